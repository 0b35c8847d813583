//! Getting from the model flags to an engine, with progress on a terminal.

use std::num::NonZeroUsize;
use std::time::Instant;

use ascend_llm::acl::Device;
use ascend_llm::{Engine, EngineBuilder, checkpoint};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::args::{EngineArgs, ModelArgs};
use crate::output::note;

/// A device for each rank, all in this process.
pub fn devices(args: &ModelArgs) -> ascend_llm::Result<Vec<Device>> {
    let devices = Device::open_group(args.devices(), args.ranks(), args.threads.map(NonZeroUsize::get))?;
    if args.deterministic {
        devices.iter().try_for_each(Device::set_deterministic)?;
    }
    Ok(devices)
}

pub fn device(args: &ModelArgs) -> ascend_llm::Result<Device> {
    if args.ranks() > 1 || args.expert_parallel {
        return Err(ascend_llm::Error::Unsupported("this command runs on one device".into()));
    }
    Ok(devices(args)?.remove(0))
}

/// Opens the device and finds or downloads the model.
pub fn builder(args: &ModelArgs) -> ascend_llm::Result<EngineBuilder> {
    let device = device(args)?;
    let dir = checkpoint::locate_with_progress(&args.model, progress_bar("downloading"))?;
    let builder = Engine::builder(dir).on_device(device).on_load_progress(progress_bar("loading"));
    let builder = args.max_model_len.map(NonZeroUsize::get).into_iter().fold(builder, EngineBuilder::max_model_len);
    Ok(args.rope_scaling.iter().cloned().fold(builder, EngineBuilder::rope_scaling))
}

/// An engine as the flags describe it, with the last word going to `adjust`. Unless either says otherwise it runs one
/// request at a time, so that its cache holds at most one context.
pub fn engine(args: &EngineArgs, adjust: impl FnOnce(EngineBuilder) -> EngineBuilder) -> ascend_llm::Result<Engine> {
    let builder = builder(&args.model)?;
    let start = Instant::now();
    let count = |flag: Option<NonZeroUsize>| flag.map(NonZeroUsize::get).into_iter();
    let builder = builder.max_batch(args.max_batch.map_or(1, NonZeroUsize::get));
    let builder = count(args.max_step_tokens).fold(builder, EngineBuilder::max_step_tokens);
    let builder = count(args.kv_blocks).fold(builder, EngineBuilder::kv_blocks);
    let builder = args.memory_utilization.into_iter().fold(builder, EngineBuilder::memory_utilization);
    let builder = builder.prefix_cache(!args.no_prefix_cache).speculate(args.speculate).eager(args.eager);
    let engine = adjust(builder).build()?;
    note(format_args!("device: {}; loaded in {:.1} s", engine.device(), start.elapsed().as_secs_f64()));
    Ok(engine)
}

/// A callback that shows the bytes done and in all.
pub fn progress_bar(action: &'static str) -> impl FnMut(u64, u64) + Send {
    bar(action, "{msg} [{wide_bar}] {bytes}/{total_bytes}, {eta} left")
}

/// A callback that shows the layers done and in all.
pub fn layer_bar() -> impl FnMut(usize, usize) + Send {
    let mut show = bar("validating", "{msg} [{wide_bar}] {pos}/{len} layers, {eta} left");
    move |done, total| show(done as u64, total as u64)
}

/// A callback whose bar appears at the first call and is erased when it is dropped. Off a terminal it draws nothing.
fn bar(action: &'static str, template: &'static str) -> impl FnMut(u64, u64) + Send {
    let mut bar = None;
    move |done, total| {
        let bar = bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ");
            ProgressBar::new(total).with_style(style).with_message(action).with_finish(ProgressFinish::AndClear)
        });
        bar.set_length(total);
        bar.set_position(done);
    }
}
