//! What a plan does, in words. A step names no container or revision id, so that a preview and
//! the real run can say the same.

use serde::{Deserialize, Serialize};

use crate::{
    base::{RevisionId, ServiceName},
    xds::FileId,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub service: Option<ServiceName>,
    pub action: Action,
    pub text: String,
    /// The step is taken only if this file is written.
    #[serde(skip)]
    pub file: Option<FileId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    StartEnvoy,
    ReplaceEnvoy,
    Configure,
    Pull,
    Hook,
    Start,
    Unpause,
    AddCluster,
    UpdateCluster,
    Verify,
    Route,
    Listen,
    Hold,
    Drain,
    RemoveCluster,
    Stop,
    Close,
}

/// Something that happened to a service, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub service: ServiceName,
    pub kind: NoticeKind,
    pub revision: Option<RevisionId>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoticeKind {
    Changed,
    Crashed,
    Released,
    Removed,
    OperatorCommand,
    RolloutStarted,
    StepPassed,
    ApprovalAwaited,
    RolloutPassed,
    RolloutFailed,
    RolledBack,
    Unpinned,
}

impl NoticeKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Changed => "changed",
            Self::Crashed => "crashed",
            Self::Released => "released",
            Self::Removed => "removed",
            Self::OperatorCommand => "steered",
            Self::RolloutStarted => "rolloutStarted",
            Self::StepPassed => "stepPassed",
            Self::ApprovalAwaited => "approvalAwaited",
            Self::RolloutPassed => "rolloutPassed",
            Self::RolloutFailed => "rolloutFailed",
            Self::RolledBack => "rolledBack",
            Self::Unpinned => "unpinned",
        }
    }

    /// Whether `notify` posts it.
    pub fn is_announced(self) -> bool {
        matches!(
            self,
            Self::RolloutStarted
                | Self::ApprovalAwaited
                | Self::RolloutPassed
                | Self::RolloutFailed
                | Self::RolledBack
                | Self::Unpinned
        )
    }
}

/// What a step says when nothing is left to serve, as under `strategy: recreate`.
pub const GAP: &str = "there is a gap in service until an instance is healthy";
