//! Reads with a size limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads to the end, and fails rather than hold more than `limit` bytes.
pub fn read_limited(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit.min(256));
    source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it is longer than {limit} bytes")));
    }
    Ok(bytes)
}

/// Reads a UTF-8 file of at most `limit` bytes.
pub fn read_text(path: &Path, limit: usize) -> io::Result<String> {
    String::from_utf8(read_limited(File::open(path)?, limit)?)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_file_is_cut_off() {
        assert_eq!(read_limited(io::repeat(0), 9).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
        assert_eq!(read_limited(&b"abc"[..], 3).unwrap(), b"abc");
    }
}
