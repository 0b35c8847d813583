//! Which CANN release the device imitates.

use std::fmt;
use std::str::FromStr;

use acl_sys::Operator;

/// Which CANN release's operators and limits the device has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// `8.1`: only the operators in the headers of CANN 8.1.RC1, with the older, narrower limits.
    Cann8_1,
    /// `current`: the operators and limits of Huawei's sources of 2026.
    #[default]
    Current,
    /// `next`: `current` without the operators whose removal Huawei has announced.
    Next,
    /// `9.0`: `current` with the gated delta rule of CANN 8.5 and 9.0: no chunk operator, and only a BF16 state.
    Cann9_0,
    /// `9.1`: `current` with the gated delta rule of CANN 9.1: only a BF16 state.
    Cann9_1,
}

impl Profile {
    /// Every profile, oldest first.
    pub const ALL: &[Profile] = &[Self::Cann8_1, Self::Cann9_0, Self::Cann9_1, Self::Current, Self::Next];

    /// Whether this release exports `operator`.
    pub fn offers(self, operator: Operator) -> bool {
        use Operator::*;
        match self {
            Self::Cann8_1 => !matches!(
                operator,
                FusedInferAttentionScoreV4
                    | GroupedMatmulV5
                    | GroupedMatmulWeightNz
                    | GroupedMatmulSwigluQuantWeightNZ
                    | MatmulWeightNz
                    | AddRmsNormQuantV2
                    | MoeGatingTopK
                    | MoeInitRoutingV3
                    | RecurrentGatedDeltaRule
                    | ChunkGatedDeltaRule
                    | ScatterPaKvCache
                    | ApplyTopKTopP
            ),
            Self::Cann9_0 => operator != ChunkGatedDeltaRule,
            Self::Cann9_1 | Self::Current => true,
            Self::Next => !matches!(operator, FusedInferAttentionScore | GroupedMatmulV4),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Cann8_1 => "8.1",
            Self::Cann9_0 => "9.0",
            Self::Cann9_1 => "9.1",
            Self::Current => "current",
            Self::Next => "next",
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Profile {
    type Err = ParseProfileError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL.iter().copied().find(|profile| profile.name() == name).ok_or_else(|| ParseProfileError(name.into()))
    }
}

/// A name that is no [`Profile`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseProfileError(String);

impl fmt::Display for ParseProfileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = Profile::ALL.iter().map(|profile| profile.name()).collect();
        write!(f, "there is no CPU device profile {:?}; use one of {}", self.0, names.join(", "))
    }
}

impl std::error::Error for ParseProfileError {}
