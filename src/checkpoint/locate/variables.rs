//! Environment variables, read as the hubs' Python clients read them.

use std::collections::HashMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

/// One that is empty counts as unset.
pub(super) struct Variables {
    pub values: HashMap<OsString, OsString>,
    /// The user's home folder.
    pub home: PathBuf,
}

impl Variables {
    pub fn from_env() -> Self {
        Self { values: env::vars_os().collect(), home: env::home_dir().unwrap_or_default() }
    }

    /// Without the white space around it, which a value read from a file often has.
    pub fn text(&self, name: &str) -> Option<&str> {
        Some(self.values.get(OsStr::new(name))?.to_str()?.trim()).filter(|value| !value.is_empty())
    }

    /// Whether a switch is on, if it is set.
    pub fn switch(&self, name: &str) -> Option<bool> {
        self.text(name).map(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"))
    }

    /// With any `~` and `$VAR` expanded that the shell has left, as in a Dockerfile or a systemd unit.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        let value = self.values.get(OsStr::new(name)).filter(|value| !value.is_empty())?;
        let Some(text) = value.to_str() else { return Some(value.into()) };
        Some((*shellexpand::full_with_context_no_errors(text, || self.home.to_str(), |name| self.text(name))).into())
    }

    /// Where Hugging Face's client keeps its cache and its token.
    pub fn hugging_face_home(&self) -> PathBuf {
        let caches = || self.path("XDG_CACHE_HOME").unwrap_or_else(|| self.home.join(".cache"));
        self.path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
    }
}
