//! Getting from the model flags to an engine, with progress on a terminal.

use std::num::NonZeroUsize;
use std::time::Instant;

use ascend_llm::acl::Device;
use ascend_llm::{DeviceSpec, Engine, checkpoint};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::args::ModelArgs;
use crate::output::note;

/// An engine for one request at a time, whose cache therefore holds at most one context.
pub fn engine(args: &ModelArgs) -> ascend_llm::Result<Engine> {
    let device = Device::open_with(args.device.unwrap_or(DeviceSpec::Auto), args.threads.map(NonZeroUsize::get))?;
    let dir = checkpoint::locate_with_progress(&args.model, progress_bar("downloading"))?;
    let start = Instant::now();
    let engine =
        Engine::builder(dir).on_device(device).max_batch(1).on_load_progress(progress_bar("loading")).build()?;
    note(format_args!("device: {}; loaded in {:.1} s", engine.device(), start.elapsed().as_secs_f64()));
    Ok(engine)
}

/// A callback whose bar appears at the first call and is erased when it is dropped. Off a terminal it draws nothing.
fn progress_bar(action: &'static str) -> impl FnMut(u64, u64) + Send {
    const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes}, {eta} left";
    let mut bar = None;
    move |done, total| {
        let bar = bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid").progress_chars("=> ");
            ProgressBar::new(total).with_style(style).with_message(action).with_finish(ProgressFinish::AndClear)
        });
        bar.set_length(total);
        bar.set_position(done);
    }
}
