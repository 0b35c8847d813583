//! Integration tests, in one binary so that the crate is linked once.

mod checkpoint_chat;
mod checkpoint_config;
mod checkpoint_fixture;
mod checkpoint_released;
mod checkpoint_tokenizer;
mod checkpoint_weights;
mod accuracy;
mod acl;
mod attention;
#[cfg(feature = "cli")]
mod cli;
mod common;
mod engine;
mod validate;
mod vectors;
