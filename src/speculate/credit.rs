//! The time that a drafter may spend while it is not expected to pay.
//!
//! The credit is what the drafter has saved lately, and a small allowance. So a good drafter gets through a hard
//! passage, and a useless one costs little more than the allowance. All amounts are in plain steps of one request, so
//! what a drafter saved for a lone request buys few trials that hold up a whole batch.

use super::tuning::Tuning;

#[derive(Debug)]
pub(super) struct Credit {
    tuning: &'static Tuning,
    balance: f32,
    /// Savings beyond the most balance. They are paid out little by little, so that trials are spread over the text.
    reserve: f32,
    for_later_replies: f32,
}

impl Credit {
    pub fn new(tuning: &'static Tuning) -> Self {
        Self { tuning, balance: tuning.first_balance, reserve: tuning.first_reserve, for_later_replies: 0.0 }
    }

    /// A new reply may be hard throughout, so it may spend no more of the savings than a process's first.
    pub fn begin_reply(&mut self) {
        let savings = (self.reserve + self.for_later_replies).min(self.tuning.most_reserve);
        self.reserve = savings.min(self.tuning.first_reserve);
        self.for_later_replies = savings - self.reserve;
    }

    /// A full balance covers anything, or one timing that is far too high would end the trials for good.
    pub fn covers(&self, steps: f32) -> bool {
        self.balance >= steps.min(self.tuning.most_balance)
    }

    /// Books a round that gave `tokens`, and cost `steps` plain steps, both summed over its sequences.
    pub fn book(&mut self, tokens: f32, steps: f32) {
        let balance = self.balance + tokens - steps + self.tuning.allowance * steps;
        // Negative when the balance overflows into the reserve.
        let paid_out = (self.tuning.payout * self.reserve).min(self.tuning.most_balance - balance);
        self.reserve = (self.reserve - paid_out).min(self.tuning.most_reserve);
        self.balance = (balance + paid_out).max(-self.tuning.most_debt);
    }
}
