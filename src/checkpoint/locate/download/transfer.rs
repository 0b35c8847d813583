//! Fetching one file: from where an earlier try stopped, and under its name only once it is known to be right.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use ureq::http::header;

use super::http::{Client, Failure, header_text};
use super::remote::{RemoteFile, Verifier};
use crate::checkpoint::Error;

const BUFFER_BYTES: usize = 1 << 20;

/// Whether `path` has the size and checksum of `remote`.
pub(super) fn holds(path: &Path, remote: &RemoteFile) -> bool {
    path.metadata().is_ok_and(|found| found.len() == remote.size)
        && File::open(path).and_then(|file| read_through(&file, remote)).is_ok_and(|verifier| verifier.matches())
}

fn read_through<'a>(file: &File, remote: &'a RemoteFile) -> io::Result<Verifier<'a>> {
    let mut verifier = Verifier::new(remote);
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, file), &mut verifier)?;
    Ok(verifier)
}

/// Fetches the file `name` to `target`, and tells `progress` how many of its bytes are there. The caller holds the lock.
pub(super) fn fetch(
    client: &Client,
    name: &str,
    remote: &RemoteFile,
    target: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<(), Failure> {
    // Not the name that the Python clients use, since they do not take our lock.
    let path = target.with_added_extension("ascend-llm.incomplete");
    let unwritable = |cause| Error::write(&path, cause);
    // Without a checksum, nothing would show that an earlier run's bytes are those of another file.
    let file = File::options().read(true).write(true).create(true).truncate(remote.checksum.is_none()).open(&path);
    let file = file.map_err(unwritable)?;
    let verifier = read_through(&file, remote).map_err(unwritable)?;
    let mut partial = Partial { name, remote, path: &path, file, verifier };

    let mut furthest = 0;
    client.retry(|has_advanced| {
        let received = partial.receive(client, &mut |bytes| {
            if bytes > furthest {
                (furthest, *has_advanced) = (bytes, true);
                progress(bytes.min(remote.size));
            }
        });
        received.and_then(|()| partial.check())
    })?;
    Ok(partial.file.sync_all().and_then(|()| fs::rename(&path, target)).map_err(unwritable)?)
}

/// A file on its way, open at its end.
struct Partial<'a> {
    name: &'a str,
    remote: &'a RemoteFile,
    path: &'a Path,
    file: File,
    verifier: Verifier<'a>,
}

impl Partial<'_> {
    fn receive(&mut self, client: &Client, progress: &mut dyn FnMut(u64)) -> Result<(), Failure> {
        let (name, RemoteFile { url, size, .. }) = (self.name, self.remote);
        if self.verifier.seen >= *size {
            return Ok(());
        }
        let response = client.get(url, self.verifier.seen)?;
        let range = header_text(&response, header::CONTENT_RANGE).and_then(|range| range.strip_prefix("bytes "));
        let start = range.and_then(|range| range.split_once('-')?.0.parse::<u64>().ok());
        // Such as a proxy's error page, which must not cost the bytes that are there.
        if let Some(length) = response.body().content_length().filter(|length| start.is_none() && length != size) {
            return Err(Failure::Transient(format!("{name} came with {length} bytes in place of {size}")));
        }
        if start.unwrap_or(0) != self.verifier.seen {
            self.clear()?;
            if start.is_some_and(|start| start > 0) {
                return Err(Failure::Transient(format!("the wrong part of {name} came")));
            }
        }
        // One byte too many is enough to fail the check.
        let mut body = response.into_body().into_reader().take((size - self.verifier.seen).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let bytes = match body.read(&mut buffer) {
                Ok(0) if self.verifier.seen < *size => return Err(Failure::Transient(format!("{name} was cut short"))),
                Ok(0) => return Ok(()),
                Ok(count) => &buffer[..count],
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(Client::explain(url, cause.into())),
            };
            self.file.write_all(bytes).map_err(|cause| Error::write(self.path, cause))?;
            self.verifier.update(bytes);
            progress(self.verifier.seen);
        }
    }

    fn check(&mut self) -> Result<(), Failure> {
        if self.verifier.matches() {
            return Ok(());
        }
        self.clear()?;
        Err(Failure::Transient(format!(
            "{} arrived damaged: it does not have the checksum that the hub lists",
            self.name
        )))
    }

    fn clear(&mut self) -> Result<(), Error> {
        self.verifier = Verifier::new(self.remote);
        self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(|cause| Error::write(self.path, cause))
    }
}
