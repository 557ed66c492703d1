//! What the `serde` forms of requests, options and replies need beyond a derive.

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::Result;
use crate::error::error;
use crate::speculate::Stats;

/// An error starts with `what`, and the path of the field at fault.
pub(super) fn from_json<T: DeserializeOwned>(what: &str, json: &str) -> Result<T> {
    let mut reader = serde_json::Deserializer::from_str(json);
    let read = serde_path_to_error::deserialize(&mut reader).map_err(|cause| {
        // A field's path says more than its place, in JSON that a program has written.
        let place = format!(" at line {} column {}", cause.inner().line(), cause.inner().column());
        if cause.inner().is_data() { cause.to_string().replace(&place, "") } else { cause.to_string() }
    });
    let whole = read.and_then(|value| reader.end().map(|()| value).map_err(|cause| cause.to_string()));
    whole.map_err(|cause| error!(InvalidInput, "{what}: {cause}"))
}

/// People leave out the brackets round a single string.
pub(super) fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(one) => Ok(vec![one]),
        Value::Null => Ok(Vec::new()),
        more => Vec::deserialize(more).map_err(D::Error::custom),
    }
}

/// Adds what the methods of `stats` give, so that no reader in another language has to compute it.
pub(super) fn with_figures<S: Serializer>(stats: &Stats, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Figures<'a> {
        drafted: usize,
        accepted: usize,
        rollbacks: usize,
        tokens_per_round: f64,
        acceptance_by_position: Vec<f64>,
        #[serde(flatten)]
        stats: &'a Stats,
    }
    let figures = Figures {
        drafted: stats.drafted(),
        accepted: stats.accepted(),
        rollbacks: stats.rollbacks(),
        tokens_per_round: stats.tokens_per_round(),
        acceptance_by_position: stats.acceptance_by_position(),
        stats,
    };
    figures.serialize(serializer)
}
