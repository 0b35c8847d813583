//! The lines of a file or of stdin, as editors and scripts write them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use crate::lines::{Content, max_line_bytes, read_line};
use crate::{Error, Result};

const UTF16_BOMS: [&[u8]; 2] = [b"\xFF\xFE", b"\xFE\xFF"];

pub struct Line {
    /// From 1, counting blank lines, as an editor does.
    pub number: u64,
    pub content: Content,
}

pub struct Input {
    name: String,
    reader: Box<dyn BufRead + Send>,
    lines_read: u64,
    max_bytes: usize,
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
        let (mut opens, mut closes) = (false, false);
        while let Some(Line { content, .. }) = counting.next_line()? {
            opens |= total == 0 && matches!(content.as_deref(), Ok(b"[" | b"{"));
            closes = matches!(content.as_deref(), Ok(b"]" | b"}"));
            total += 1;
        }
        if opens && closes {
            let problem = "it is one JSON value over many lines; write one whole object a line, as `jq -c` does";
            return Err(failed(io::Error::other(problem)));
        }
        file.rewind().map_err(failed)?;
        Ok(Self { total: Some(total), ..Self::new(&name, file) })
    }

    fn new(name: &str, source: impl Read + Send + 'static) -> Self {
        Self {
            name: name.into(),
            reader: Box::new(BufReader::new(source)),
            lines_read: 0,
            max_bytes: max_line_bytes(0),
            total: None,
        }
    }

    /// Makes room for the lines of a model with this context.
    pub fn for_context(self, tokens: usize) -> Self {
        Self { max_bytes: max_line_bytes(tokens), ..self }
    }

    /// The next line that is not blank.
    pub fn next_line(&mut self) -> Result<Option<Line>> {
        self.read().map_err(|cause| Error::Input { name: self.name.clone(), cause })
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        while let Some(content) = read_line(&mut self.reader, self.max_bytes)? {
            self.lines_read += 1;
            let number = self.lines_read;
            if number == 1 && content.as_ref().is_ok_and(|bytes| UTF16_BOMS.iter().any(|bom| bytes.starts_with(bom))) {
                return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
            }
            let content = content.map(|bytes| bytes.trim_ascii_end().to_vec());
            if !content.as_ref().is_ok_and(Vec::is_empty) {
                return Ok(Some(Line { number, content }));
            }
        }
        Ok(None)
    }
}
