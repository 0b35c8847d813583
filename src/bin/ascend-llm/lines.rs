//! Reading one line of input, within a limit.

use std::io::{self, BufRead, Read};

const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";

/// A line's bytes, or why they were not kept.
pub type Content = Result<Vec<u8>, String>;

/// Room for a whole context with every character escaped, and for tools and a schema. Parsed, a line can take 40
/// times its size.
pub fn max_line_bytes(context: usize) -> usize {
    (4 << 20) + 32 * context
}

/// The next line with its line end, or `None` at the end of the input.
pub fn read_line(reader: &mut impl BufRead, max_bytes: usize) -> io::Result<Option<Content>> {
    let mut bytes = Vec::new();
    if reader.take(max_bytes as u64 + 1).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    if bytes.len() > max_bytes && !bytes.ends_with(b"\n") {
        reader.skip_until(b'\n')?;
        return Ok(Some(Err(format!("longer than this model's limit of {max_bytes} bytes a line; shorten it"))));
    }
    // Files that were joined with `cat` have a mark on later lines too.
    if bytes.starts_with(UTF8_BOM) {
        bytes.drain(..UTF8_BOM.len());
    }
    Ok(Some(Ok(bytes)))
}
