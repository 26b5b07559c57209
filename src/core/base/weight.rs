//! Weights, which are percentages of traffic.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A percentage from 0 to 100%, stored in hundredths of a percent.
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

    /// `part / whole`, rounded down. If `whole` is zero, the result is 100%.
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

    /// The product of two weights, rounded down. For example, 50% of 10% is 5%.
    pub const fn of(self, whole: Self) -> Self {
        Self(self.0 * whole.0 / Self::ALL.0)
    }
}

impl TryFrom<u32> for Weight {
    type Error = &'static str;

    fn try_from(hundredths: u32) -> Result<Self, Self::Error> {
        if hundredths > Self::ALL.0 {
            Err("a weight is at most 100%")
        } else {
            Ok(Self(hundredths))
        }
    }
}

impl From<Weight> for u32 {
    fn from(weight: Weight) -> Self {
        weight.0
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}%", self.percent()))
    }
}
