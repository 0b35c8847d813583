//! The report as text.

use std::fmt::{self, Display, Formatter, Write};

use super::{DeviceFacts, Installation, Measurement, Outcome, Report};

const OUTCOMES: [(Outcome, &str, &str); 5] = [
    (Outcome::Passed, "ok", "passed"),
    (Outcome::Failed, "FAILED", "failed"),
    (Outcome::Note, "note", "noted"),
    (Outcome::NotOffered, "not offered", "not offered"),
    (Outcome::NotRun, "not run", "not run"),
];

/// One labelled entry. Paths, variables and CANN's messages may hold anything, so control characters are escaped.
fn entry(f: &mut Formatter, label: &str, text: impl Display) -> fmt::Result {
    write!(f, "  {label:<17}")?;
    for character in text.to_string().chars() {
        match character {
            '\n' => write!(f, "\n{:21}", "")?,
            _ if character.is_control() => write!(f, "{}", character.escape_default())?,
            _ => f.write_char(character)?,
        }
    }
    writeln!(f)
}

fn entries(f: &mut Formatter, mut label: &str, texts: impl IntoIterator<Item = impl Display>) -> fmt::Result {
    texts.into_iter().try_for_each(|text| entry(f, std::mem::take(&mut label), text))
}

fn installation(f: &mut Formatter, cann: &Installation) -> fmt::Result {
    writeln!(f, "\nCANN")?;
    entries(f, "root", &cann.root)?;
    entries(f, "libraries", &cann.libraries)?;
    entries(f, "does not load", &cann.error)?;
    if !cann.searched.is_empty() {
        entry(f, "not found", "so only the CPU device is available; CANN's set_env.sh sets ASCEND_HOME_PATH")?;
    }
    entries(f, "searched", &cann.searched)
}

fn device(f: &mut Formatter, device: &DeviceFacts) -> fmt::Result {
    writeln!(f, "\nDevice")?;
    entry(f, "name", &device.name)?;
    if device.is_card {
        entry(f, "chip", &device.chip)?;
    } else {
        entry(f, "chip", format_args!("none: this is no card, but the CPU device following {}'s rules", device.chip))?;
    }
    entries(f, "visible devices", device.visible_devices)?;
    let memory =
        device.free_memory.zip(device.total_memory).map(|(free, total)| (free as f64 / 1e9, total as f64 / 1e9));
    entries(f, "memory", memory.map(|(free, total)| format!("{free:.1} of {total:.1} GB free")))?;
    let label = if device.is_card { "versions" } else { "imitates" };
    entries(f, label, device.versions.iter().map(|(package, version)| format!("{package} {version}")))?;
    let operators = |offered| device.operators.iter().filter(move |(_, has)| **has == offered).map(|(name, _)| &**name);
    names(f, "operators", operators(true).collect())?;
    names(f, "lacks operators", operators(false).collect())?;
    names(f, "lacks functions", device.missing_functions.iter().map(String::as_str).collect())
}

fn names(f: &mut Formatter, label: &str, names: Vec<&str>) -> fmt::Result {
    if names.is_empty() { entry(f, label, "none") } else { entries(f, label, names.chunks(4).map(|row| row.join(" "))) }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "ascend-llm {} ({})", self.version, self.commit)?;
        entry(f, "host", &self.host)?;
        entries(f, "environment", self.environment.iter().map(|(name, value)| format!("{name}={value}")))?;
        installation(f, &self.cann)?;
        if let Some(facts) = &self.device {
            device(f, facts)?;
        }

        if let Some(model) = &self.probed_with {
            writeln!(f, "\nSequences")?;
            entry(f, "probed with", model)?;
        }
        for sequence in &self.sequences {
            entry(f, &sequence.job, sequence.chosen.as_deref().unwrap_or("none that the device accepts"))?;
            for refusal in &sequence.refused {
                entry(f, "", format_args!("  not {}: {}", refusal.candidate, refusal.reason))?;
            }
        }

        writeln!(f, "\nChecks, with their relative L2 errors")?;
        for check in &self.checks {
            let label = OUTCOMES.iter().find(|(outcome, ..)| *outcome == check.outcome).map_or("", |labels| labels.1);
            match (&check.detail, check.rel_l2) {
                (Some(detail), _) => entry(f, label, format_args!("{}\n{detail}", check.name))?,
                (None, Some(error)) => entry(f, label, format_args!("{:<72} {error:.1e}", check.name))?,
                (None, None) => entry(f, label, &check.name)?,
            }
        }
        if !self.parts.is_empty() {
            writeln!(f, "\nMeasurements")?;
            for Measurement { name, value, unit } in &self.measurements {
                entry(f, &format!("{value:>15.0}"), format_args!("{unit:<13} {name}"))?;
            }
            writeln!(f, "\nParts")?;
        }
        for part in &self.parts {
            entry(
                f,
                if part.passed { "ok" } else { "FAILED" },
                format_args!("{}, in {:.1} s", part.name, part.seconds),
            )?;
        }
        let counts = OUTCOMES.iter().filter_map(|(outcome, _, word)| {
            let count = self.checks.iter().filter(|check| check.outcome == *outcome).count();
            (count > 0).then(|| format!("{count} {word}"))
        });
        let verdict = if self.passed { "PASSED" } else { "FAILED" };
        let no_card = self.device.as_ref().is_some_and(|device| !device.is_card);
        let caveat = if no_card { " on the CPU device, which is no card" } else { "" };
        writeln!(f, "\n{verdict}{caveat}: {}", counts.collect::<Vec<_>>().join(", "))
    }
}
