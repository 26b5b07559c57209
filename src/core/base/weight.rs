//! A share of traffic.

use std::fmt;

use serde::{Deserialize, Serialize};

/// From 0 to 100%, in hundredths of a percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Weight(u32);

impl Weight {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(10_000);

    /// More than 100% counts as 100%.
    pub const fn from_hundredths(hundredths: u32) -> Self {
        if hundredths > Self::ALL.0 {
            Self::ALL
        } else {
            Self(hundredths)
        }
    }

    /// `part` of `whole`, rounded down. Nothing of nothing is all of it.
    pub fn ratio(part: u32, whole: u32) -> Self {
        Self::ALL
            .0
            .saturating_mul(part)
            .checked_div(whole)
            .map_or(Self::ALL, Self::from_hundredths)
    }

    pub const fn hundredths(self) -> u32 {
        self.0
    }

    pub fn percent(self) -> f64 {
        f64::from(self.0) / 100.0
    }

    pub const fn plus(self, other: Self) -> Self {
        Self::from_hundredths(self.0 + other.0)
    }

    pub const fn minus(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// This share of `whole`, rounded down.
    pub const fn of(self, whole: Self) -> Self {
        Self(self.0 * whole.0 / Self::ALL.0)
    }
}

impl TryFrom<u32> for Weight {
    type Error = &'static str;

    fn try_from(hundredths: u32) -> Result<Self, Self::Error> {
        if hundredths > Self::ALL.0 {
            Err("a share is at most 100%")
        } else {
            Ok(Self(hundredths))
        }
    }
}

impl From<Weight> for u32 {
    fn from(share: Weight) -> Self {
        share.0
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}%", self.percent()))
    }
}
