//! What the test modules share.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use acl_cpu::{Instance, Options};
use ascend_llm::acl::{Device, DeviceSpec};
use ascend_llm::validate::Difference;

pub const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/test-data/tiny-qwen3-moe");
pub const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The folders that `scripts/make_random_models.py` wrote.
pub fn random_models() -> Vec<PathBuf> {
    folders_in("ASCEND_LLM_RANDOM_MODELS")
}

/// The folders in the one that an environment variable names.
pub fn folders_in(variable: &str) -> Vec<PathBuf> {
    let root = std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"));
    let mut models: Vec<_> = std::fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()).collect();
    models.retain(|dir| dir.is_dir());
    models.sort();
    models
}

/// A copy of [`TINY`] to change or damage.
pub fn copy_of_tiny() -> tempfile::TempDir {
    copy_of(Path::new(TINY))
}

/// The first half of [`TINY`], without its tokenizer.
pub fn tiny_with_two_layers() -> tempfile::TempDir {
    let model = tempfile::tempdir().unwrap();
    let tiny = Path::new(TINY);
    let bytes = std::fs::read(tiny.join("model.safetensors")).unwrap();
    let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(name, _)| !name.contains("layers.2.") && !name.contains("layers.3."));
    std::fs::write(model.path().join("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    std::fs::write(model.path().join("config.json"), std::fs::read(tiny.join("config.json")).unwrap()).unwrap();
    edit_config(model.path(), "num_hidden_layers", 2);
    model
}

pub fn copy_of(model: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(model).unwrap().map(Result::unwrap) {
        std::fs::write(copy.path().join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
    }
    copy
}

pub fn edit_config(model: &Path, key: &str, value: impl Into<serde_json::Value>) {
    let path = model.join("config.json");
    let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let text_model = if config.get("text_config").is_some() { &mut config["text_config"] } else { &mut config };
    text_model[key] = value.into();
    std::fs::write(path, config.to_string()).unwrap();
}

pub fn relative_l2(got: &[f32], expected: &[f32]) -> f64 {
    Difference::between(got, expected).relative_l2()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn repository_path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

/// Runs `work` on a thread that is left behind if it hangs, so that the test fails instead.
pub fn within<T: Send + 'static>(limit: Duration, what: &str, work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(limit).unwrap_or_else(|error| panic!("{what} hung or panicked: {error}"))
}

/// A device that, if it is the CPU's, fails the test on any hazard or leak when dropped. Declare it before whatever
/// uses it, so that it is dropped last.
pub struct TestDevice {
    device: Option<Device>,
    pub cpu: Option<Instance>,
}

/// The card that `ASCEND_LLM_DEVICE` names, else a strict CPU device of the profile that `ACL_CPU_PROFILE` names.
pub fn device() -> TestDevice {
    device_with_memory(MEMORY)
}

/// Like [`device`], for a model that needs more than [`MEMORY`].
pub fn device_with_memory(bytes: usize) -> TestDevice {
    match std::env::var("ASCEND_LLM_DEVICE").map(|spec| spec.parse().unwrap()) {
        Ok(spec @ DeviceSpec::Npu(_)) => TestDevice { device: Some(Device::open(spec).unwrap()), cpu: None },
        _ => cpu_device(strict_options().memory(bytes)),
    }
}

/// Has room for the activations that an engine reserves for latent attention. Give the engine its number of blocks.
pub const ROOMY: usize = 1 << 30;

/// Small, because strict mode fills all that is allocated, and an engine sizes its cache from what is free.
const MEMORY: usize = 256 << 20;

pub fn strict_options() -> Options {
    Options::from_env().unwrap().strict(true).memory(MEMORY)
}

pub fn cpu_device(options: Options) -> TestDevice {
    let instance = Instance::new(options);
    TestDevice { device: Some(Device::on_cpu(&instance).unwrap()), cpu: Some(instance) }
}

/// Runs `work` on the CPU devices of one instance, and fails on any hazard or leak.
pub fn with_cpu_devices<T>(options: Options, count: usize, work: impl FnOnce(&[Device], &Instance) -> T) -> T {
    with_cpu_devices_of(options.memory(count * MEMORY), count, work)
}

/// Like [`with_cpu_devices`], with the memory that `options` gives them together.
pub fn with_cpu_devices_of<T>(options: Options, count: usize, work: impl FnOnce(&[Device], &Instance) -> T) -> T {
    let instance = Instance::new(options.devices(count).threads(1));
    let devices: Vec<_> = (0..count).map(|index| Device::on_cpu_index(&instance, index).unwrap()).collect();
    let result = work(&devices, &instance);
    assert_eq!(instance.leaks(), [""; 0], "leaked on the device");
    drop(devices);
    assert_eq!(instance.violations(), [""; 0], "hazards on the device");
    result
}

impl Deref for TestDevice {
    type Target = Device;

    fn deref(&self) -> &Device {
        self.device.as_ref().unwrap()
    }
}

impl Drop for TestDevice {
    fn drop(&mut self) {
        if let Some(instance) = self.cpu.as_ref().filter(|_| !std::thread::panicking()) {
            assert_eq!(instance.leaks(), [""; 0], "leaked on the device");
            self.device = None;
            assert_eq!(instance.violations(), [""; 0], "hazards on the device");
        }
    }
}
