//! The work that a device is given, as counts of kernels and, when asked for, as a list of shapes for `plan` to price.

use acl_sys::Operator;

use crate::acl::launch::{Arg, Call, Callee, Role};
use crate::acl::stream::{Queue, Stream};
use crate::acl::{DType, Device, Tensor};

/// One thing that the device does.
#[derive(Clone, Debug)]
pub(crate) enum Task {
    Operator(Kernel),
    /// With the bytes of one rank's two buffers, which tell the kind.
    Collective {
        sent: usize,
        received: usize,
        ranks: usize,
    },
}

/// An operator's call, without its data.
#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    /// CANN's, such as `aclnnMatmul`.
    pub name: String,
    pub operands: Vec<Operand>,
    /// The integer parameters and lists.
    numbers: Vec<(String, Vec<i64>)>,
    texts: Vec<String>,
    /// The size of each copy that a card adds.
    pub hidden_copies: Vec<usize>,
}

/// A tensor argument.
#[derive(Clone, Debug)]
pub(crate) struct Operand {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub is_read: bool,
    pub is_written: bool,
}

/// What a graph holds. Its tasks are only listed while the device is taping.
#[derive(Debug, Default)]
pub(in crate::acl) struct Tape {
    pub kernels: u64,
    pub tasks: Vec<Task>,
}

impl Operand {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.dtype.bytes_for(self.len())
    }
}

impl Kernel {
    pub fn operand(&self, name: &str) -> Option<&Operand> {
        self.operands.iter().find(|operand| operand.name == name)
    }

    /// Whether it is the value of a parameter.
    pub fn has_text(&self, text: &str) -> bool {
        self.texts.iter().any(|given| given == text)
    }

    /// Empty if the parameter was not given.
    pub fn numbers(&self, name: &str) -> &[i64] {
        self.numbers.iter().find(|(given, _)| given == name).map_or(&[], |(_, numbers)| numbers)
    }
}

impl Task {
    pub(in crate::acl) fn of(call: &Call<impl Callee>) -> Self {
        let operand = |(name, tensor, role): (&str, &Tensor, Role)| Operand {
            name: name.into(),
            shape: tensor.shape().into(),
            dtype: tensor.dtype(),
            is_read: role != Role::Output,
            is_written: role != Role::Input,
        };
        let numbers = call.args.iter().filter_map(|&(name, arg)| match arg {
            Arg::Int(value) => Some((name.into(), vec![value])),
            Arg::Ints(values) => Some((name.into(), values.into())),
            _ => None,
        });
        let texts = call.args.iter().filter_map(|(_, arg)| match arg {
            Arg::Str(text) => Some(text.to_string_lossy().into()),
            _ => None,
        });
        Self::Operator(Kernel {
            name: call.operator.to_string(),
            operands: call.tensors().map(operand).collect(),
            numbers: numbers.collect(),
            texts: texts.collect(),
            hidden_copies: hidden_copies(call).map(|tensor| tensor.dtype().bytes_for(tensor.len())).collect(),
        })
    }
}

/// The tensor of each copy kernel that CANN launches beside the operator's own. It packs a strided input, unpacks into a
/// strided output, and does both for one that is updated in place.
fn hidden_copies<'a>(call: &Call<'a, impl Callee>) -> impl Iterator<Item = &'a Tensor> {
    let operator = call.operator.declared();
    let is_copy = operator == Some(Operator::InplaceCopy);
    // A product takes a transposed view as a flag.
    let is_flag = move |tensor: &Tensor| {
        let rank = tensor.shape().len();
        operator.is_some_and(|operator| ["Matmul", "MatMul"].iter().any(|word| operator.name().contains(word)))
            && rank >= 2
            && tensor.transpose(rank - 2, rank - 1).is_ok_and(|stored| stored.is_contiguous())
    };
    let strided = call.tensors().filter(move |(_, tensor, _)| !tensor.is_contiguous() && !is_flag(tensor));
    let copies = move |role| if role == Role::InPlace && !is_copy { 2 } else { 1 };
    // A copy's first is the one that was asked for.
    strided.flat_map(move |(_, tensor, role)| std::iter::repeat_n(tensor, copies(role))).skip(usize::from(is_copy))
}

impl Device {
    /// The tasks since the last call. The first call starts the list.
    pub(crate) fn take_tasks(&self) -> Vec<Task> {
        self.tally().take_tasks()
    }
}

impl Stream {
    /// Counts a call that has been queued. One that was captured counts at each replay.
    pub(in crate::acl) fn count_call(&self, queue: &mut Queue, call: &Call<impl Callee>) {
        // A replay rewrites such a call, and it is taped then, with its lengths.
        let is_rewritten =
            queue.recording.is_some() && call.args.iter().any(|(name, _)| name.starts_with("actualSeqLengthsKv"));
        self.count(queue, 1 + hidden_copies(call).count() as u64, || (!is_rewritten).then(|| Task::of(call)));
    }

    pub(in crate::acl) fn count_collective(&self, queue: &mut Queue, [input, output]: [&Tensor; 2], ranks: usize) {
        let [sent, received] = [input, output].map(|tensor| tensor.span().len());
        self.count(queue, 0, || Some(Task::Collective { sent, received, ranks }));
    }

    fn count(&self, queue: &mut Queue, kernels: u64, task: impl FnOnce() -> Option<Task>) {
        let tally = self.device().tally();
        match &mut queue.recording {
            Some(recording) => {
                recording.tape.kernels += kernels;
                recording.tape.tasks.extend(tally.is_taping().then(task).flatten());
            }
            None => {
                tally.kernels.add(kernels);
                tally.tape(task);
            }
        }
    }
}
