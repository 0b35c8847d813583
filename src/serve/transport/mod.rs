//! HTTP itself: connections, bodies and the API key.

pub(super) mod auth;
pub(super) mod body;
mod connection;
mod run;

pub(super) use self::run::run;
