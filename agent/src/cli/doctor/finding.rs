//! One thing that is wrong, and its remedy.

use serde::Serialize;

use crate::model::Problem;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Traffic is going wrong, or is about to.
    Fault,
    /// It may be meant.
    Warning,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// An UpperCamelCase word, the same as the reason of the agent's event if there is one.
    pub check: String,
    pub problem: String,
    pub rule: Option<String>,
    pub fix: Option<String>,
    /// For what may be a change in flight: a digest of the state that the agent should reach.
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

    pub fn quoting(self, rule: &impl ToString) -> Self {
        Self { rule: Some(rule.to_string()), ..self }
    }

    pub fn unless_passing(self, awaited: u64) -> Self {
        Self { awaited: Some(awaited), ..self }
    }
}
