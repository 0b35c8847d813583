//! Getting from the model flags to an engine, with progress on a terminal.

use std::num::NonZeroUsize;
use std::thread;
use std::time::{Duration, Instant};

use ascend_llm::acl::Device;
use ascend_llm::{Engine, EngineBuilder, Error, Launch, checkpoint};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::args::{EngineArgs, ModelArgs};
use crate::exit;
use crate::output::note;

/// How long after a rank's failure the main thread has to report it.
const TIME_TO_REPORT: Duration = Duration::from_secs(8);

/// A device for each rank, all in this process.
pub fn devices(args: &ModelArgs) -> ascend_llm::Result<Vec<Device>> {
    if Launch::from_env()?.is_some() {
        let advice = "this command drives all its devices from one process; start it with --tp and without a launcher";
        return Err(Error::Unsupported(advice.into()));
    }
    let devices = Device::open_group(args.devices(), args.ranks(), args.threads.map(NonZeroUsize::get))?;
    if args.deterministic {
        devices.iter().try_for_each(Device::set_deterministic)?;
    }
    Ok(devices)
}

/// Opens the devices and finds or downloads the model. Under a launcher that waits until the job has been joined, and
/// only rank 0 returns.
pub fn builder(args: &ModelArgs, eager: bool) -> ascend_llm::Result<EngineBuilder> {
    follow_if_launched(args, eager)?;
    let builder = match Launch::from_env()? {
        Some(launch) => launched(args, launch),
        None => {
            let devices = devices(args)?;
            // The head is small, so a wrong name for it should not wait for the model's download.
            if let Some(head) = args.draft.head() {
                checkpoint::locate_draft_model(head, progress_bar("downloading the draft head"))?;
            }
            Engine::builder(checkpoint::locate_with_progress(&args.model, progress_bar("downloading"))?)
                .on_devices(devices)
        }
    };
    Ok(with_model_flags(builder, args, eager).on_load_progress(progress_bar("loading")))
}

/// A builder with the flags, for which nothing has been opened or downloaded.
pub fn unopened(args: &ModelArgs, eager: bool) -> EngineBuilder {
    with_model_flags(placed(args), args, eager)
}

/// On a launched rank other than 0, serves rank 0 until it ends, and then exits. A command calls it before it opens a
/// file or port that only rank 0 needs.
pub fn follow_if_launched(args: &ModelArgs, eager: bool) -> ascend_llm::Result<()> {
    let Some(launch) = Launch::from_env()?.filter(|launch| launch.rank() > 0) else { return Ok(()) };
    with_model_flags(launched(args, launch), args, eager).follow()?;
    exit::finish(0)
}

fn launched(args: &ModelArgs, launch: Launch) -> EngineBuilder {
    placed(args).launch(launch)
}

/// A builder that opens the devices and finds the model itself.
fn placed(args: &ModelArgs) -> EngineBuilder {
    let mut builder = Engine::builder(&args.model).devices(args.devices().iter().copied());
    if let Some(ranks) = args.tp {
        builder = builder.tensor_parallel(ranks.get());
    }
    if let Some(threads) = args.threads {
        builder = builder.threads(threads.get());
    }
    builder
}

/// The main thread may be waiting for input or a download, or be stuck in the driver.
fn exit_unless_reported(error: &Error) {
    let message = format!("error: {error}");
    thread::spawn(move || {
        thread::sleep(TIME_TO_REPORT);
        note(message);
        exit::at_once(1)
    });
}

/// The flags that must be the same on every rank, and the end of a job in which one fails.
fn with_model_flags(builder: EngineBuilder, args: &ModelArgs, eager: bool) -> EngineBuilder {
    let builder = builder.on_rank_failure(exit_unless_reported);
    let mut builder = builder
        .expert_parallel(args.expert_parallel)
        .deterministic(args.deterministic)
        .pin_threads(!args.no_pin_threads)
        .eager(eager);
    if let Some(tokens) = args.max_model_len {
        builder = builder.max_model_len(tokens.get());
    }
    if let Some(int_type) = args.quantize {
        builder = builder.quantize(int_type);
    }
    if let Some(scaling) = &args.rope_scaling {
        builder = builder.rope_scaling(scaling.clone());
    }
    args.draft.apply(builder)
}

/// An engine as the flags describe it, with the last word going to `adjust`. Unless either says otherwise it runs one
/// request at a time, so that its cache holds at most one context.
pub fn engine(args: &EngineArgs, adjust: impl FnOnce(EngineBuilder) -> EngineBuilder) -> ascend_llm::Result<Engine> {
    let builder = builder(&args.model, args.eager)?;
    let start = Instant::now();
    let engine = adjust(with_engine_flags(builder, args)).build()?;
    note_loaded(engine.device(), engine.ranks(), start);
    Ok(engine)
}

/// `count` such engines, which divide the devices between them.
#[cfg(feature = "serve")]
pub fn replicas(
    args: &EngineArgs,
    count: usize,
    adjust: impl Fn(EngineBuilder) -> EngineBuilder,
) -> ascend_llm::Result<ascend_llm::Replicas> {
    if count == 1 {
        return engine(args, adjust).map(Into::into);
    }
    let start = Instant::now();
    let replicas = ascend_llm::Replicas::build(count, || {
        // A failed rank ends its own replica, and not the process.
        let builder = unopened(&args.model, args.eager).on_rank_failure(|_| {});
        adjust(with_engine_flags(builder, args)).on_load_progress(progress_bar("loading"))
    })?;
    let first = &replicas.engines()[0];
    note_loaded(first.device(), first.ranks() * count, start);
    Ok(replicas)
}

fn with_engine_flags(builder: EngineBuilder, args: &EngineArgs) -> EngineBuilder {
    let builder = args.sizing.apply(builder.max_batch(1));
    builder.prefix_cache(!args.no_prefix_cache)
}

fn note_loaded(first: &Device, devices: usize, start: Instant) {
    let others = if devices > 1 { format!(" and {} more", devices - 1) } else { String::new() };
    note(format_args!("device: {first}{others}; loaded in {:.1} s", start.elapsed().as_secs_f64()));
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
