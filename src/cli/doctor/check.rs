//! The result of one check.

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub grade: Grade,
    pub message: String,
    /// What to do about it. It is set unless the grade is `Ok`.
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Grade {
    Ok,
    /// Something is amiss, but the manifests can run all the same.
    Warn,
    Fail,
}

impl Check {
    pub fn ok(name: &'static str, message: impl Into<String>) -> Self {
        Self {
            name,
            grade: Grade::Ok,
            message: message.into(),
            remedy: None,
        }
    }

    pub fn warn(name: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            name,
            grade: Grade::Warn,
            message: message.into(),
            remedy: Some(remedy.into()),
        }
    }

    pub fn fail(name: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            grade: Grade::Fail,
            ..Self::warn(name, message, remedy)
        }
    }

    /// Turns a failure into a warning if the manifests do not need what was checked.
    pub fn required_if(self, is_needed: bool) -> Self {
        if is_needed || self.grade != Grade::Fail {
            return self;
        }
        Self {
            grade: Grade::Warn,
            message: format!("{} (these manifests do not need it)", self.message),
            ..self
        }
    }
}
