//! Integration tests, in one binary so that the crate is linked once.

mod accuracy;
mod acl;
mod against_cpu;
mod attention;
mod bench;
mod chat;
mod checkpoint_chat;
mod checkpoint_config;
mod checkpoint_fixture;
mod checkpoint_released;
mod checkpoint_settings;
mod checkpoint_tokenizer;
mod checkpoint_weights;
mod cli;
mod cli_files;
mod cli_input;
mod cli_ranks;
mod collectives;
mod common;
mod control_tokens;
mod deepseek;
mod diff;
mod doctor;
mod draft_heads;
mod draft_logits;
mod ending;
mod engine;
mod estimate;
mod fault_sweep;
mod faults;
mod first_run;
mod golden;
mod granite;
mod graph;
mod hybrid;
mod hybrid_fixture;
mod hybrid_layers;
#[cfg(feature = "json-schema")]
mod json_schema;
mod kernels;
mod latent_attention;
mod layering;
mod nz;
mod observer;
mod own_layers;
mod plan;
mod quant_ops;
mod quantised_exports;
mod quantised_fixture;
mod quantised_models;
mod quantised_ranks;
mod quantised_rows;
mod quantize;
mod random_head;
mod random_model;
mod ranks;
mod recurrent_state;
mod reload;
mod replicas;
mod reply;
mod sampling;
mod scheduling;
mod seeded;
#[cfg(feature = "serve")]
mod serve_api;
#[cfg(feature = "serve")]
mod serve_client;
#[cfg(feature = "serve")]
mod serve_dialects;
#[cfg(feature = "serve")]
mod serve_fields;
#[cfg(feature = "serve")]
mod serve_fixture;
#[cfg(feature = "serve")]
mod serve_hybrid;
#[cfg(feature = "serve")]
mod serve_lifecycle;
#[cfg(feature = "serve")]
mod serve_limits;
#[cfg(feature = "serve")]
mod serve_operations;
mod sharding;
mod soundness;
mod speculation;
mod validate;
mod validate_deepseek;
mod validate_granite;
mod validate_hybrid;
mod validate_outputs;
mod validate_sharded;
mod vectors;
