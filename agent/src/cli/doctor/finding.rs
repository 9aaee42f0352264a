//! One thing that is wrong, and its remedy.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    io::{self, Write},
    process::ExitCode,
};

use serde::{Deserialize, Serialize};

use crate::{
    cli::output::{cells, word, write_aligned},
    model::Problem,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Traffic is going wrong, or is about to.
    Fault,
    /// It may be meant.
    Warning,
    /// Nothing is wrong.
    Note,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    /// An UpperCamelCase word, the same as the reason of the agent's event if there is one.
    pub check: String,
    pub problem: String,
    pub rule: Option<String>,
    pub fix: Option<String>,
    /// For what may be a change in flight: a digest of what it is about.
    #[serde(skip)]
    pub awaited: Option<u64>,
}

impl Finding {
    pub fn new(
        severity: Severity,
        check: &str,
        problem: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        let (check, problem, fix) = (check.into(), problem.into(), Some(fix.into()));
        Self { severity, check, problem, rule: None, fix, awaited: None }
    }

    /// The agent's messages end in their remedy, after a semicolon.
    pub fn from_message(severity: Severity, check: &str, message: &str) -> Self {
        match message.split_once("; ") {
            Some((problem, fix)) => Self::new(severity, check, problem, fix),
            None => Self { fix: None, ..Self::new(severity, check, message, "") },
        }
    }

    pub fn from_problem(problem: &Problem) -> Self {
        Self::from_message(Severity::Warning, problem.reason, &problem.to_string())
    }

    /// Its lines, with `details` last.
    pub fn write(&self, out: &mut impl Write, details: &[[&str; 2]]) -> io::Result<()> {
        write_aligned(
            out,
            &[cells![format!("{}: {}", word(self.severity), self.check)]],
            &mut Vec::new(),
        )?;
        let title = if self.severity == Severity::Note { "  state:" } else { "  problem:" };
        let mut lines = vec![cells![title, self.problem]];
        lines.extend(self.rule.iter().map(|rule| cells!["  rule:", rule]));
        lines.extend(self.fix.iter().map(|fix| cells!["  fix:", fix]));
        lines.extend(details.iter().map(|[title, text]| cells![format!("  {title}:"), text]));
        write_aligned(out, &lines, &mut Vec::new())?;
        writeln!(out)
    }

    pub fn quoting(self, rule: &impl ToString) -> Self {
        Self { rule: Some(rule.to_string()), ..self }
    }

    /// It stands only if a second look finds the same.
    pub fn unless_passing(self) -> Self {
        let subject = self.problem.clone();
        self.unless_passing_for(subject)
    }

    /// It stands only if a second look also finds fault with `subject`, in whatever words.
    pub fn unless_passing_for(self, subject: impl Hash) -> Self {
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(subject);
        Self { awaited: Some(digest), ..self }
    }
}

/// How many findings there are of each severity.
pub struct Tally {
    faults: usize,
    warnings: usize,
    has_gaps: bool,
}

impl Tally {
    pub fn of<'a>(findings: impl Iterator<Item = &'a Finding> + Clone) -> Self {
        let count = |severity| findings.clone().filter(|it| it.severity == severity).count();
        let has_gaps = findings.clone().any(|it| it.check.ends_with("NotChecked"));
        Self { faults: count(Severity::Fault), warnings: count(Severity::Warning), has_gaps }
    }

    pub fn exit_code(&self, is_strict: bool) -> ExitCode {
        let fails = self.faults > 0 || (is_strict && self.warnings > 0);
        if fails { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self { faults: 0, warnings: 0, has_gaps: false } => f.write_str("no problems found"),
            Self { faults: 0, warnings: 0, .. } => f.write_str("not everything could be checked"),
            Self { faults, warnings, .. } => write!(f, "faults: {faults}, warnings: {warnings}"),
        }
    }
}
