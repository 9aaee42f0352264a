//! The manual's commands, taken from its pages.

const INSTALL: &str = include_str!("../../../../docs/install.md");
const MIGRATION: &str = include_str!("../../../../docs/migration.md");

/// The first block of commands under this heading of `docs/install.md`.
#[track_caller]
pub fn install(heading: &str) -> &'static str {
    let (_, section) = INSTALL.split_once(&format!("\n## {heading}\n")).expect(heading);
    blocks(section.split("\n## ").next().unwrap()).next().expect(heading)
}

/// The block of `docs/migration.md` that starts with this comment.
#[track_caller]
pub fn migration(comment: &str) -> &'static str {
    let start = format!("# {comment}");
    blocks(MIGRATION).find(|block| block.trim_start().starts_with(&start)).expect(comment)
}

fn blocks(text: &str) -> impl Iterator<Item = &str> {
    text.split("```").filter_map(|block| block.strip_prefix("sh\n"))
}
