//! Makes a group's HCCL communicator.

use std::sync::mpsc;

use super::message::Message;
use super::{Group, out_of_step};
use crate::Result;
use crate::acl::{AbortSignal, Communicator, Device, RootInfo, Stream, Tensor};

impl<M> Group<M> {
    /// As [`new_communicator`](Self::new_communicator), except that a rank which is alone gets none.
    pub fn connect(&self, stream: &Stream) -> Result<Option<Communicator>> {
        (self.ranks > 1).then(|| self.new_communicator(stream)).transpose()
    }

    /// Returns once every rank has called it, which each does once. From then on, a failure of any rank ends the waits
    /// of `stream`.
    pub fn new_communicator(&self, stream: &Stream) -> Result<Communicator> {
        if self.ranks > 1 && !self.spans_processes {
            stream.device().check_ranks_can_share_process()?;
        }
        stream.set_abort_signal(&self.alarm.signal)?;
        let root = if self.rank == 0 {
            let root = RootInfo::new(stream.device())?;
            self.send(Message::RootInfo(root.as_bytes().into()));
            root
        } else {
            let Message::RootInfo(bytes) = &*self.receive()? else { return Err(out_of_step()) };
            RootInfo::from_bytes(bytes)?
        };
        // Joining, and a first collective, block in HCCL where no alarm reaches. So a thread that can be left does both.
        let (device, signal, rank, ranks) = (stream.device().clone(), self.alarm.signal.clone(), self.rank, self.ranks);
        let (sender, receiver) = mpsc::channel();
        self.spawn(format!("ascend-llm-hccl-{rank}"), move || {
            let joined = Communicator::new(&device, &root, rank, ranks).map(|communicator| {
                let warmed = warm_up(&communicator, &device, &signal);
                (communicator, warmed)
            });
            drop(device);
            let _ = sender.send(joined);
        })?;
        let (communicator, warmed) = self.wait_for(&receiver)??;
        self.communicator.get_or_init(|| communicator.clone());
        warmed.map(|()| communicator)
    }
}

/// Brings up the links, so that a network that does not work is found out before the weights are read.
fn warm_up(communicator: &Communicator, device: &Device, signal: &AbortSignal) -> Result<()> {
    let stream = Stream::new(device)?;
    stream.set_abort_signal(signal)?;
    communicator.all_reduce_sum(&Tensor::from_slice(&stream, &[0f32; 256], &[256])?)?;
    Ok(stream.synchronize()?)
}
