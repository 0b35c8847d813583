//! The `ascend-llm` command.

fn main() {}
