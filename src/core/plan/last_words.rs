//! What a container printed before it failed, made fit for a message.

use crate::{manifest::Container, state::status::printable};

/// A cause comes before its stack trace, and a summary after it.
const FIRST_LINES: usize = 10;
const LAST_LINES: usize = 20;
const LONGEST_LINE: usize = 500;

/// As the end of a sentence. Secrets are taken out first, as a part of one could not be found.
pub fn last_words(lines: &[String], container: &Container) -> String {
    let text = container.redact(lines.join("\n"));
    let mut lines: Vec<_> = text.lines().map(shown).collect();
    if let left_out @ 2.. = lines.len().saturating_sub(FIRST_LINES + LAST_LINES) {
        lines.splice(
            FIRST_LINES..FIRST_LINES + left_out,
            [format!("... {left_out} lines ...")],
        );
    }
    format!("; its last lines:\n  {}", lines.join("\n  "))
}

fn shown(line: &str) -> String {
    let line = line.replace('\t', "    ");
    match line
        .char_indices()
        .nth(LONGEST_LINE)
        .and_then(|(end, _)| line.get(..end))
    {
        Some(start) => printable(start) + "...",
        None => printable(&line),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::{Version, services_from};

    fn words(lines: &[String]) -> String {
        let env = "{LONG: x, URL: 'postgres://app:s3same@db/shop', DB_PASSWORD: hunter2, MODE: production}";
        let services = services_from(&format!(
            "kind: Service\nname: web\nversions: {{v1: {{image: a, env: {env}}}}}"
        ))
        .unwrap();
        let Some(Version::Container(mut container)) = services[0].versions.values().next().cloned()
        else {
            panic!()
        };
        container
            .spec
            .env
            .insert("LONG".into(), "token".repeat(200).as_str().into());
        container.from_env_file.insert("LONG".into());
        last_words(lines, &container)
    }

    #[test]
    fn a_secret_is_named_and_no_part_of_it_shown() {
        let lines = [
            "token".repeat(200),
            "s3same and hunter2 refused in production".into(),
        ];
        assert_eq!(
            words(&lines),
            "; its last lines:\n  ${LONG}\n  ${URL} and ${DB_PASSWORD} refused in production"
        );
    }

    #[test]
    fn a_cause_outlasts_a_long_stack_trace() {
        let lines: Vec<_> = (0..100).map(|n| format!("line {n}.")).collect();
        let words = words(&lines);
        assert!(
            ["line 0.", "line 9.", "70 lines", "line 80.", "line 99."]
                .iter()
                .all(|part| words.contains(part)),
            "{words}"
        );
    }

    #[test]
    fn a_line_is_short_and_cannot_steer_a_terminal() {
        assert_eq!(shown("\u{1b}[2Jé\r"), r"\u{1b}[2Jé\r");
        assert_eq!(shown(&"é".repeat(9000)), "é".repeat(LONGEST_LINE) + "...");
    }
}
