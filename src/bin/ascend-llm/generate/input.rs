//! The lines of a file or of stdin, as editors and scripts write them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use crate::{Error, Result};

/// Room for a million-token context with every character escaped.
const MAX_LINE_BYTES: usize = 64 << 20;
const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";
const UTF16_BOMS: [&[u8]; 2] = [b"\xFF\xFE", b"\xFE\xFF"];

pub struct Line {
    /// From 1, counting blank lines, as an editor does.
    pub number: u64,
    /// Its bytes, or why they were not kept.
    pub content: std::result::Result<Vec<u8>, String>,
}

pub struct Input {
    name: String,
    reader: Box<dyn BufRead + Send>,
    lines_read: u64,
    /// How many lines are not blank, unless the input can be read only once.
    pub total: Option<u64>,
}

impl Input {
    /// `-` is stdin. A regular file is read through once, which counts its lines and shows that it can be read.
    pub fn open(path: &Path) -> Result<Self> {
        if path == "-" {
            return Ok(Self::new("stdin", io::stdin()));
        }
        let name = path.display().to_string();
        let failed = |cause| Error::Input { name: name.clone(), cause };
        let mut file = File::open(path).map_err(failed)?;
        let kind = file.metadata().map_err(failed)?.file_type();
        if !kind.is_file() && !kind.is_dir() {
            return Ok(Self::new(&name, file));
        }
        let (mut counting, mut total) = (Self::new(&name, file.try_clone().map_err(failed)?), 0);
        while counting.next_line()?.is_some() {
            total += 1;
        }
        file.rewind().map_err(failed)?;
        Ok(Self { total: Some(total), ..Self::new(&name, file) })
    }

    fn new(name: &str, source: impl Read + Send + 'static) -> Self {
        Self { name: name.into(), reader: Box::new(BufReader::new(source)), lines_read: 0, total: None }
    }

    /// The next line that is not blank.
    pub fn next_line(&mut self) -> Result<Option<Line>> {
        self.read().map_err(|cause| Error::Input { name: self.name.clone(), cause })
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        loop {
            let mut bytes = Vec::new();
            if self.reader.by_ref().take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? == 0 {
                return Ok(None);
            }
            self.lines_read += 1;
            let number = self.lines_read;
            if number == 1 && UTF16_BOMS.iter().any(|bom| bytes.starts_with(bom)) {
                return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
            }
            if bytes.len() > MAX_LINE_BYTES && !bytes.ends_with(b"\n") {
                self.reader.skip_until(b'\n')?;
                let problem = format!("longer than the limit of {} MiB", MAX_LINE_BYTES >> 20);
                return Ok(Some(Line { number, content: Err(problem) }));
            }
            // Files that were joined with `cat` have a mark on later lines too.
            let content = bytes.strip_prefix(UTF8_BOM).unwrap_or(&bytes).trim_ascii_end();
            if !content.is_empty() {
                return Ok(Some(Line { number, content: Ok(content.into()) }));
            }
        }
    }
}
