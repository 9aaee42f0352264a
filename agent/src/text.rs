//! Lists and names as text.

use std::fmt::{Debug, Display};

pub fn joined(items: impl IntoIterator<Item: Display>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

/// The first few items, and how many more there are.
pub fn abridged(items: &[impl Display], most: usize, separator: &str) -> String {
    let shown = joined(items.iter().take(most), separator);
    match items.len().saturating_sub(most) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// A constant's name in lower case, as in `from_pod`.
pub fn lowercase(constant: impl Debug) -> String {
    format!("{constant:?}").to_lowercase()
}

/// A control character, a line separator, or a mark that changes the direction of writing.
pub fn steers_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text from outside, made safe to show.
pub fn printable(text: &str) -> String {
    text.replace(steers_terminal, "?")
}

/// One word of a command that a reader may paste into a shell.
pub fn shell_word(text: &str) -> String {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:".contains(c)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
