//! An instance with a device and a stream, and shorthand for the calls that tests make on the way to their point.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};

use acl_cpu::{Instance, Options};
use acl_sys::*;

/// Calls an entry point.
macro_rules! call {
    ($card:expr, $name:ident($($arg:expr),* $(,)?)) => {
        // SAFETY: tests pass valid host pointers. Handles and device addresses are the device's to check.
        unsafe { $card.api.$name.unwrap()($($arg),*) }
    };
}

/// Calls an entry point that must succeed.
macro_rules! ok {
    ($card:expr, $($call:tt)*) => {{
        let status = call!($card, $($call)*);
        assert_eq!(status, 0, "{}", $card.message());
    }};
}

/// Calls an entry point that must fail with `$status` and an error text that contains `$text`.
macro_rules! fails {
    ($card:expr, $status:expr, $text:expr, $($call:tt)*) => {{
        let status = call!($card, $($call)*);
        $card.assert_failed(status, $status, $text);
    }};
}

/// As `fails!`, and strict mode must have listed it as its latest violation.
macro_rules! caught {
    ($card:expr, $status:expr, $text:expr, $($call:tt)*) => {{
        fails!($card, $status, $text, $($call)*);
        let violations = $card.instance.violations();
        assert!(violations.last().is_some_and(|latest| latest.contains($text)), "{violations:?}");
    }};
}

pub type Ptr = *mut c_void;

/// Elements in each of the tests' vectors.
pub const LEN: usize = 16;
pub const BYTES: usize = LEN * 4;

pub struct Card {
    pub instance: Instance,
    pub api: Api,
    pub context: aclrtContext,
    pub stream: aclrtStream,
    device: i32,
}

// SAFETY: the pointers are handles, which any thread may pass.
unsafe impl Sync for Card {}

pub fn options() -> Options {
    Options::default().threads(2).memory(64 << 20)
}

/// Runs `test` in strict mode, where it must commit no violation, and without.
pub fn in_both_modes(test: impl Fn(&Card)) {
    for strict in [true, false] {
        let card = Card::new(options().strict(strict));
        test(&card);
        assert_eq!(card.instance.violations(), [""; 0]);
    }
}

/// Runs `test` on a thread that has made no call yet.
pub fn on_new_thread(test: impl FnOnce() + Send) {
    std::thread::scope(|scope| scope.spawn(test).join().unwrap());
}

impl Card {
    pub fn new(options: Options) -> Self {
        let instance = Instance::new(options);
        instance.select();
        // SAFETY: NULL asks for the default configuration.
        assert_eq!(unsafe { instance.api().aclInit.unwrap()(null()) }, ACL_SUCCESS);
        // SAFETY: likewise.
        assert_eq!(unsafe { instance.api().aclnnInit.unwrap()(null()) }, ACL_SUCCESS);
        Self::on_device(instance, 0)
    }

    /// Another device of an instance that has been initialised.
    pub fn on_device(instance: Instance, device: i32) -> Self {
        instance.select();
        let mut card = Self { api: instance.api(), instance, context: null_mut(), stream: null_mut(), device };
        ok!(card, aclrtSetDevice(device));
        ok!(card, aclrtGetCurrentContext(&mut card.context));
        card.stream = card.new_stream();
        card
    }

    pub fn strict() -> Self {
        Self::new(options().strict(true))
    }

    pub fn relaxed() -> Self {
        Self::new(options())
    }

    pub fn message(&self) -> String {
        let text = call!(self, aclGetRecentErrMsg());
        // SAFETY: a C string, which lasts until the next call.
        if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
    }

    #[track_caller]
    pub fn assert_failed(&self, status: i32, expected: i32, text: &str) {
        let message = self.message();
        assert!(status == expected && message.contains(text), "status {status}: {message}");
    }

    pub fn new_stream(&self) -> aclrtStream {
        let mut stream = null_mut();
        ok!(self, aclrtCreateStream(&mut stream));
        stream
    }

    pub fn event(&self) -> aclrtEvent {
        let mut event = null_mut();
        ok!(self, aclrtCreateEventExWithFlag(&mut event, ACL_EVENT_SYNC | ACL_EVENT_TIME_LINE));
        event
    }

    pub fn external_event(&self) -> aclrtEvent {
        let mut event = null_mut();
        ok!(self, aclrtCreateEventWithFlag(&mut event, ACL_EVENT_EXTERNAL));
        event
    }

    /// Holds `stream` back until the returned event is recorded.
    pub fn gate(&self, stream: aclrtStream) -> aclrtEvent {
        let gate = self.external_event();
        ok!(self, aclrtStreamWaitEvent(stream, gate));
        ok!(self, aclrtResetEvent(gate, stream));
        gate
    }

    pub fn open(&self, gate: aclrtEvent) {
        ok!(self, aclrtRecordEvent(gate, null_mut()));
    }

    #[track_caller]
    pub fn sync(&self) {
        ok!(self, aclrtSynchronizeStream(self.stream));
    }

    pub fn malloc(&self, bytes: usize) -> Ptr {
        let mut buffer = null_mut();
        ok!(self, aclrtMalloc(&mut buffer, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
        buffer
    }

    /// A device vector with `value` in every element.
    pub fn vector(&self, value: f32) -> Ptr {
        let (buffer, values) = (self.malloc(BYTES), [value; LEN]);
        ok!(self, aclrtMemcpy(buffer, BYTES, values.as_ptr().cast(), BYTES, ACL_MEMCPY_HOST_TO_DEVICE));
        buffer
    }

    pub fn pinned(&self, value: f32) -> Ptr {
        let mut buffer = null_mut();
        ok!(self, aclrtMallocHost(&mut buffer, BYTES));
        refill(buffer, value);
        buffer
    }

    /// The one value that a device vector holds throughout.
    #[track_caller]
    pub fn read(&self, buffer: Ptr) -> f32 {
        let mut values = [0f32; LEN];
        ok!(self, aclrtMemcpy(values.as_mut_ptr().cast(), BYTES, buffer, BYTES, ACL_MEMCPY_DEVICE_TO_HOST));
        assert!(values.iter().all(|value| value.to_bits() == values[0].to_bits()), "{values:?}");
        values[0]
    }

    pub fn upload(&self, device: Ptr, pinned: Ptr) {
        ok!(self, aclrtMemcpyAsync(device, BYTES, pinned, BYTES, ACL_MEMCPY_HOST_TO_DEVICE, self.stream));
    }

    pub fn view(&self, data: Ptr, dtype: aclDataType, len: i64, stride: i64, offset: i64) -> *mut aclTensor {
        // The storage claims to be large enough, so that only the allocation can tell otherwise.
        let storage = offset + len * stride;
        call!(self, aclCreateTensor(&len, 1, dtype, &stride, offset, ACL_FORMAT_ND, &storage, 1, data))
    }

    pub fn tensor(&self, data: Ptr) -> *mut aclTensor {
        self.view(data, ACL_FLOAT, LEN as i64, 1, 0)
    }

    /// Phase one of `out = -x`.
    #[track_caller]
    pub fn plan_neg(&self, x: *mut aclTensor, out: *mut aclTensor) -> (u64, *mut aclOpExecutor) {
        let (mut size, mut executor) = (0, null_mut());
        ok!(self, aclnnNegGetWorkspaceSize(x, out, &mut size, &mut executor));
        (size, executor)
    }

    /// Launches `out = -x`.
    pub fn neg(&self, x: Ptr, out: Ptr, stream: aclrtStream) {
        let (x, out) = (self.tensor(x), self.tensor(out));
        ok!(self, aclnnNeg(null_mut(), 0, self.plan_neg(x, out).1, stream));
        ok!(self, aclDestroyTensor(x));
        ok!(self, aclDestroyTensor(out));
    }

    /// Launches `x += amount`.
    pub fn add(&self, x: Ptr, mut amount: f32, stream: aclrtStream) {
        let (mut size, mut executor, mut one) = (0, null_mut(), 1f32);
        let x = self.tensor(x);
        let amount = call!(self, aclCreateScalar((&raw mut amount).cast(), ACL_FLOAT));
        let alpha = call!(self, aclCreateScalar((&raw mut one).cast(), ACL_FLOAT));
        ok!(self, aclnnInplaceAddsGetWorkspaceSize(x, amount, alpha, &mut size, &mut executor));
        ok!(self, aclnnInplaceAdds(null_mut(), size, executor, stream));
        ok!(self, aclDestroyTensor(x));
        ok!(self, aclDestroyScalar(amount));
        ok!(self, aclDestroyScalar(alpha));
    }

    /// Launches a gather whose indices are the bits of the vector `index`: in range if it holds 0.0, else far out.
    pub fn gather(&self, index: Ptr, stream: aclrtStream) {
        let (mut size, mut executor) = (0, null_mut());
        let (x, out) = (self.tensor(self.malloc(BYTES)), self.tensor(self.malloc(BYTES)));
        let index = self.view(index, ACL_INT32, LEN as i64, 1, 0);
        ok!(self, aclnnIndexSelectGetWorkspaceSize(x, 0, index, out, &mut size, &mut executor));
        ok!(self, aclnnIndexSelect(self.malloc(size as usize + 1), size, executor, stream));
    }

    /// Captures what `queue` gives the card's stream.
    pub fn capture(&self, queue: impl FnOnce()) -> aclmdlRI {
        let mut graph = null_mut();
        ok!(self, aclmdlRICaptureBegin(self.stream, ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL));
        queue();
        ok!(self, aclmdlRICaptureEnd(self.stream, &mut graph));
        graph
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        // A failed test may leave a stream blocked, and some tests reset the device themselves.
        if !std::thread::panicking() && call!(self, aclrtSetCurrentContext(self.context)) == 0 {
            ok!(self, aclrtResetDevice(self.device));
        }
    }
}

pub fn refill(pinned: Ptr, value: f32) {
    // SAFETY: from `Card::pinned`, and no copy of it is running.
    unsafe { pinned.cast::<[f32; LEN]>().write([value; LEN]) };
}
