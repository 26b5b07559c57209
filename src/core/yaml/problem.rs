//! An error in a user's input, in the form in which it is shown and stored.

use std::fmt;

use anstyle::{AnsiColor, Style};
use serde::{Deserialize, Serialize};
use unicode_width::UnicodeWidthStr;

use super::{excerpt, text::escape};

/// An error for the user. It holds no secret value, and prints no control character.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// The file, as the user would recognise it.
    pub source: String,
    /// The line, counted from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
    /// The column, in characters and counted from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub column: Option<usize>,
    pub message: String,
    /// The offending line, with whatever could be a secret masked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excerpt: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Problem {
    /// A problem with the source as a whole, which has no line.
    pub fn new(source: &str, message: &str, hint: Option<&str>) -> Self {
        Self {
            source: escape(source),
            line: None,
            column: None,
            message: escape(message),
            excerpt: None,
            hint: hint.map(escape),
        }
    }

    /// Formats the problem like a compiler's error: several coloured lines, with no final line
    /// break.
    pub fn report(&self) -> String {
        let red = AnsiColor::Red.on_default().bold();
        let blue = AnsiColor::Blue.on_default().bold();
        let bold = Style::new().bold();
        let number = self.line.map(|line| line.to_string()).unwrap_or_default();
        let gutter = " ".repeat(number.len().max(1));
        let mut lines = vec![
            format!("{red}error{red:#}{bold}: {}{bold:#}", self.message),
            format!("{gutter}{blue}-->{blue:#} {}", self.place()),
        ];
        if let Some(excerpt) = &self.excerpt {
            lines.push(format!("{gutter} {blue}|{blue:#}"));
            lines.push(format!("{blue}{number} |{blue:#} {excerpt}"));
            if let Some(before) = self
                .column
                .and_then(|column| excerpt::before(excerpt, column))
            {
                let indent = " ".repeat(before.width());
                lines.push(format!("{gutter} {blue}|{blue:#} {indent}{red}^{red:#}"));
            }
        }
        if let Some(hint) = &self.hint {
            lines.push(format!(
                "{gutter} {blue}={blue:#} {bold}hint{bold:#}: {hint}"
            ));
        }
        lines.join("\n")
    }

    fn place(&self) -> String {
        match (self.line, self.column) {
            (Some(line), Some(column)) => format!("{}:{line}:{column}", self.source),
            (Some(line), None) => format!("{}:{line}", self.source),
            (None, _) => self.source.clone(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place(), self.message)?;
        if let Some(hint) = &self.hint {
            write!(f, " ({hint})")?;
        }
        Ok(())
    }
}
