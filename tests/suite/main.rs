//! Integration tests, in one binary so that the crate is linked once.

mod accuracy;
mod acl;
mod against_cpu;
mod attention;
mod checkpoint_chat;
mod checkpoint_config;
mod checkpoint_fixture;
mod checkpoint_released;
mod checkpoint_tokenizer;
mod checkpoint_weights;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod cli_input;
mod common;
mod doctor;
mod engine;
mod validate;
mod random_model;
mod sampling;
mod scheduling;
mod vectors;
