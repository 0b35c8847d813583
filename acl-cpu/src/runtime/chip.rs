//! The chips that an instance can stand in for, from the platform files of CANN 8.1.

use std::ffi::CStr;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Chip {
    pub name: &'static CStr,
    /// What one device leaves to applications.
    pub memory: usize,
}

/// The platform files give nominal sizes. torch_npu's logs from cards show 60.96 of 64 GiB, and 29.50 of 32.
const fn chip(name: &'static CStr, nominal_gibibytes: usize) -> Chip {
    let system_mebibytes = if nominal_gibibytes > 32 { 3112 } else { 2560 };
    Chip { name, memory: (nominal_gibibytes << 30) - (system_mebibytes << 20) }
}

const CHIPS: [Chip; 11] = [
    chip(c"Ascend910B1", 64),
    chip(c"Ascend910B2", 64),
    Chip::DEFAULT,
    chip(c"Ascend910B4", 32),
    chip(c"Ascend910B4-1", 32),
    chip(c"Ascend910_9391", 64),
    chip(c"Ascend910_9392", 64),
    chip(c"Ascend910_9381", 64),
    chip(c"Ascend910_9382", 64),
    chip(c"Ascend910_9372", 64),
    chip(c"Ascend910_9362", 32),
];
const WITHOUT_BF16: [&str; 7] = ["910A", "910B", "910ProA", "910ProB", "910PremiumA", "310P1", "310P3"];
const PREFIX: &str = "Ascend";

impl Chip {
    pub const DEFAULT: Self = chip(c"Ascend910B3", 64);

    /// In any case, with or without `Ascend`. The error says what is wrong with the name and lists the choices.
    pub fn named(name: &str) -> Result<Self, String> {
        let is = |short: &str| [short, &format!("{PREFIX}{short}")].iter().any(|s| s.eq_ignore_ascii_case(name.trim()));
        let short = |chip: &Self| &chip.name.to_str().unwrap_or(PREFIX)[PREFIX.len()..];
        CHIPS.into_iter().find(|chip| is(short(chip))).ok_or_else(|| {
            let problem = match () {
                () if WITHOUT_BF16.into_iter().any(is) => "has no bf16",
                () if is("910B2C") => "has no memory size in CANN's platform files",
                () => "is not known",
            };
            format!("the chip {name:?} {problem}; choose one of {}", CHIPS.each_ref().map(short).join(", "))
        })
    }
}
