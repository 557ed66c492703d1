//! Every command obeys `--backend`. The tests that are named for Vulkan need a driver; a software one will do.

use std::process::Command;

use crate::{Run, on_cpu, outline, redraft};

const WITH_JSON: [&str; 5] = [
    "generate hello -n 2",
    "verify hello -n 6 --draft 3",
    "bench --only steps --rows 1 --repeats 1",
    "inspect",
    "devices",
];

fn without_drivers(arguments: &str) -> Command {
    let mut command = redraft(arguments);
    command.env("VK_DRIVER_FILES", "no-such-driver.json").env("VK_ICD_FILENAMES", "no-such-driver.json");
    command
}

fn assert_commands_run_on(backend: &str) {
    for command in WITH_JSON {
        let report = redraft(&format!("{command} --json --backend {backend}")).run().exits(0).json();
        assert_eq!(report.get("plan").unwrap_or(&report)["backend"], backend, "{command}");
    }
}

#[test]
fn commands_run_on_the_cpu_when_told_to() {
    assert_commands_run_on("cpu");
}

#[test]
fn commands_run_on_vulkan_when_told_to() {
    assert_commands_run_on("vulkan");
}

#[test]
fn a_missing_driver_is_no_reason_to_use_the_cpu_against_orders() {
    for command in WITH_JSON.into_iter().chain(["chat", "doctor", "serve --port 0"]) {
        let finished = without_drivers(&format!("{command} --backend vulkan")).run().exits(1);
        assert!(finished.error().contains("Vulkan"), "{finished:#?}");
    }
}

#[test]
fn auto_falls_back_to_the_cpu_and_says_why() {
    let finished = without_drivers("generate hello -n 2 --json").run().exits(0);
    assert!(finished.json()["backend"] == "cpu" && finished.stderr.contains("using the CPU: "), "{finished:#?}");
    let listed = without_drivers("devices").run().exits(0).stdout;
    assert!(listed.starts_with("vulkan: ") && listed.contains("chosen: CPU"), "{listed}");
}

#[test]
fn vulkan_devices_json() {
    insta::assert_snapshot!("devices_json", outline(&redraft("devices --json").run().exits(0).json()));
}

#[test]
fn the_doctor_passes_the_cpu() {
    let report = on_cpu("doctor").run().exits(0).stdout;
    assert!(report.contains("ok    weights_q4_k") && report.contains("checks passed"), "{report}");
}

#[test]
fn the_report_is_a_short_page_that_names_no_file() {
    let page = on_cpu("doctor --report").run().exits(0).stdout;
    let parts =
        ["## Redraft ", ", shaders ", "### Checks", " passed\n", "- A pass of [1, 8, 16] rows: ", "the same tokens"];
    assert!(parts.iter().all(|part| page.contains(part)) && !page.contains("**"), "{page}");
    assert!(page.lines().count() <= 80 && !page.split_whitespace().any(|word| word.starts_with('/')), "{page}");
}
