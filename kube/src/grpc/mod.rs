//! As much of gRPC as the node protocols use: one request, then one reply or a stream of them, on a Unix socket.

mod authority;
mod client;
mod server;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::RecvStream;

pub use self::client::{CALL_LIMIT, Client};
pub use self::server::serve;
use crate::error::{Error, Result};

/// What kubelet allows its own clients.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_HEADER_BYTES: u32 = 16 << 10;
const CONTENT_TYPE: &str = "application/grpc";

#[derive(prost::Message)]
pub struct Empty {}

/// The nodes of a device or of memory, alike in the PodResources and device plugin APIs.
#[derive(PartialEq, prost::Message)]
pub struct Topology {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
}

#[derive(PartialEq, prost::Message)]
pub struct Node {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

/// A message follows a byte that says whether it is compressed, and its length.
fn framed(message: &[u8]) -> Result<Bytes> {
    let length = u32::try_from(message.len()).map_err(Error::other)?;
    let mut frame = BytesMut::new();
    frame.put_u8(0);
    frame.put_u32(length);
    frame.put_slice(message);
    Ok(frame.freeze())
}

struct Messages {
    body: RecvStream,
    buffer: BytesMut,
}

impl Messages {
    fn new(body: RecvStream) -> Messages {
        Messages { body, buffer: BytesMut::new() }
    }

    /// Nothing is lost if it is cancelled.
    async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            if let Some(message) = unframed(&mut self.buffer)? {
                return Ok(Some(message));
            }
            match self.body.data().await.transpose()? {
                Some(data) => {
                    self.body.flow_control().release_capacity(data.len())?;
                    self.buffer.extend_from_slice(&data);
                }
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(Error::invalid("the stream ended inside a message")),
            }
        }
    }
}

fn unframed(buffer: &mut BytesMut) -> Result<Option<Bytes>> {
    let Some(([compressed, length @ ..], rest)) = buffer.split_first_chunk::<5>() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize;
    if *compressed != 0 {
        return Err(Error::invalid("compressed messages are not supported; turn compression off"));
    } else if length > MAX_MESSAGE_BYTES {
        return Err(Error::too_large("a message's size", MAX_MESSAGE_BYTES));
    } else if rest.len() < length {
        return Ok(None);
    }
    buffer.advance(5);
    Ok(Some(buffer.split_to(length).freeze()))
}

/// `grpc-message` is percent-encoded.
fn escaped(message: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if byte != b'%' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    message.bytes().take(1024).map(escape).collect()
}

fn unescaped(mut header: &[u8]) -> String {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = header.split_first() {
        let escape = rest.split_at_checked(2).filter(|_| first == b'%').and_then(|(digits, rest)| {
            Some((u8::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()?, rest))
        });
        let (byte, rest) = escape.unwrap_or((first, rest));
        bytes.push(byte);
        header = rest;
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_comes_out_once_it_is_whole() {
        let mut buffer = BytesMut::new();
        for byte in framed(b"abc").unwrap() {
            assert_eq!(unframed(&mut buffer), Ok(None));
            buffer.put_u8(byte);
        }
        assert_eq!(unframed(&mut buffer).unwrap().unwrap(), &b"abc"[..]);
        assert!(buffer.is_empty());
    }

    #[test]
    fn a_huge_or_compressed_message_is_refused_by_its_header() {
        for header in [[0, 1, 0, 0, 1], [1, 0, 0, 0, 1]] {
            assert!(unframed(&mut BytesMut::from(&header[..])).is_err());
        }
    }

    #[test]
    fn status_messages_survive_the_header() {
        assert_eq!(escaped("5% é\n"), "5%25 %C3%A9%0A");
        assert_eq!(unescaped(b"5%25 %C3%A9%0A%z%"), "5% é\n%z%");
    }
}
