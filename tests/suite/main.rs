//! Integration tests, in one binary so that the crate is linked once.

mod accuracy;
mod acl;
mod against_cpu;
mod attention;
mod bench;
mod checkpoint_chat;
mod checkpoint_config;
mod checkpoint_fixture;
mod checkpoint_released;
mod checkpoint_tokenizer;
mod checkpoint_weights;
mod cli;
mod cli_input;
mod collectives;
mod common;
mod doctor;
mod engine;
mod graph;
mod plan;
mod random_model;
mod sampling;
mod scheduling;
mod sharding;
mod validate;
mod validate_sharded;
mod vectors;
