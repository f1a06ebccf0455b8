//! NRI's transport: two ttrpc connections, one for each direction of calls, multiplexed on one socket.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{Mutex, mpsc};

use crate::error::{Code, Context, Error, Result};

/// The multiplexer's channels: calls to the plugin, and calls to the runtime.
const TO_PLUGIN: u32 = 1;
const TO_RUNTIME: u32 = 2;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
const HEADER_BYTES: usize = 10;
/// ttrpc's own limit.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// The runtime reads the start of a message into a buffer of this size, and drops the plugin if a
/// frame does not fit. It reads the rest in one piece.
const FIRST_FRAME_BYTES: usize = 4096;
const MAX_WAITING_CALLS: usize = 16;

#[derive(Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes = "bytes", tag = "3")]
    pub payload: Bytes,
}

#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "1")]
    status: Option<Status>,
    #[prost(bytes = "bytes", tag = "2")]
    payload: Bytes,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

/// A message, and the id of its stream.
type Packet = (u32, Bytes);

pub struct Link {
    writer: Mutex<OwnedWriteHalf>,
    requests: Mutex<mpsc::Receiver<Packet>>,
    /// With the id of the last stream that this side opened.
    responses: Mutex<(u32, mpsc::Receiver<Packet>)>,
}

impl Link {
    /// The future must run for as long as the link is used. It ends when the link fails.
    pub fn new(stream: UnixStream) -> (Link, impl Future<Output = Error>) {
        let (reader, writer) = stream.into_split();
        let (to_requests, requests) = mpsc::channel(MAX_WAITING_CALLS);
        let (to_responses, responses) = mpsc::channel(1);
        let link =
            Link { writer: writer.into(), requests: requests.into(), responses: (1, responses).into() };
        let pump = async move {
            let Err(error) = demultiplex(BufReader::new(reader), to_requests, to_responses).await;
            error
        };
        (link, pump)
    }

    pub async fn next_request(&self) -> Result<(u32, Request)> {
        let (stream, message) = self.requests.lock().await.recv().await.ok_or_else(closed)?;
        Ok((stream, Request::decode(message)?))
    }

    pub async fn respond(&self, stream: u32, outcome: Result<Vec<u8>>) -> Result<()> {
        let (code, message, payload) = match outcome {
            Ok(payload) => (0, String::new(), payload.into()),
            Err(error) => (error.code.0, error.message, Bytes::new()),
        };
        self.send(TO_PLUGIN, stream, RESPONSE, &Response { status: Some(Status { code, message }), payload })
            .await
    }

    /// Calls the runtime.
    pub async fn call<T: Message + Default>(&self, method: &str, request: &impl Message) -> Result<T> {
        let (stream, responses) = &mut *self.responses.lock().await;
        // A client's streams have odd, rising ids.
        *stream = stream.checked_add(2).ok_or_else(closed)?;
        let (service, payload) = ("nri.pkg.api.v1alpha1.Runtime".into(), request.encode_to_vec().into());
        self.send(TO_RUNTIME, *stream, REQUEST, &Request { service, method: method.into(), payload }).await?;
        let response = loop {
            match responses.recv().await.ok_or_else(closed)? {
                (id, message) if id == *stream => break Response::decode(message)?,
                _ => {}
            }
        };
        match response.status.filter(|status| status.code != 0) {
            Some(status) => Err(Error::new(Code(status.code), status.message)).context(method),
            None => Ok(T::decode(response.payload)?),
        }
    }

    async fn send(&self, channel: u32, stream: u32, kind: u8, message: &impl Message) -> Result<()> {
        let length = |bytes: usize| u32::try_from(bytes).map_err(Error::other);
        let mut packet = Vec::new();
        packet.put_u32(length(message.encoded_len())?);
        packet.put_u32(stream);
        packet.extend([kind, 0]);
        packet.extend(message.encode_to_vec());
        let (first, rest) = packet.split_at(packet.len().min(FIRST_FRAME_BYTES));
        let mut frames = Vec::new();
        for part in [first, rest].into_iter().filter(|part| !part.is_empty()) {
            frames.put_u32(channel);
            frames.put_u32(length(part.len())?);
            frames.put_slice(part);
        }
        Ok(self.writer.lock().await.write_all(&frames).await?)
    }
}

fn closed() -> Error {
    Error::unavailable("the runtime closed the connection")
}

/// Each channel is a stream of bytes, whose frames need not end where its messages do.
async fn demultiplex(
    mut from: impl AsyncRead + Unpin,
    requests: mpsc::Sender<Packet>,
    responses: mpsc::Sender<Packet>,
) -> Result<std::convert::Infallible> {
    let (mut to_plugin, mut to_runtime) = (BytesMut::new(), BytesMut::new());
    loop {
        let channel = from.read_u32().await.map_err(|_| closed())?;
        let (buffer, sink) = match channel {
            TO_PLUGIN => (&mut to_plugin, &requests),
            TO_RUNTIME => (&mut to_runtime, &responses),
            _ => return Err(Error::invalid("the peer does not speak NRI; check the socket's path")),
        };
        let length = from.read_u32().await? as usize;
        if length > HEADER_BYTES + MAX_MESSAGE_BYTES {
            return Err(Error::too_large("a frame's size", HEADER_BYTES + MAX_MESSAGE_BYTES));
        }
        let mut frame = vec![0; length];
        from.read_exact(&mut frame).await?;
        buffer.extend_from_slice(&frame);
        while let Some(packet) = take_packet(buffer)? {
            sink.send(packet).await.map_err(|_| closed())?;
        }
    }
}

fn take_packet(buffer: &mut BytesMut) -> Result<Option<Packet>> {
    let Some((mut header, rest)) = buffer.split_at_checked(HEADER_BYTES) else { return Ok(None) };
    let (length, stream) = (header.get_u32() as usize, header.get_u32());
    if length > MAX_MESSAGE_BYTES {
        return Err(Error::too_large("a message's size", MAX_MESSAGE_BYTES));
    } else if rest.len() < length {
        return Ok(None);
    }
    buffer.advance(HEADER_BYTES);
    Ok(Some((stream, buffer.split_to(length).freeze())))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn demultiplexed(input: &[u8]) -> (Error, Option<Packet>) {
        let ((to_requests, mut requests), (to_responses, _responses)) = (mpsc::channel(1), mpsc::channel(1));
        let Err(error) = demultiplex(input, to_requests, to_responses).await;
        (error, requests.recv().await)
    }

    #[tokio::test]
    async fn a_message_may_span_frames_with_another_channel_between() {
        let input =
            b"\0\0\0\x01\0\0\0\x04\0\0\0\x02\0\0\0\x02\0\0\0\x01\0\0\0\0\x01\0\0\0\x08\0\0\0\x07\x01\0hi";
        assert_eq!(demultiplexed(input).await, (closed(), Some((7, Bytes::from_static(b"hi")))));
    }

    #[tokio::test]
    async fn huge_lengths_and_other_protocols_are_refused() {
        for (input, fault) in [
            (&b"\0\0\0\x01\xff\xff\xff\xff"[..], "a frame's size"),
            (b"\0\0\0\x01\0\0\0\x0a\xff\xff\xff\xff\0\0\0\x01\x01\0", "a message's size"),
            (b"HTTP/1.1", "does not speak NRI"),
        ] {
            assert!(demultiplexed(input).await.0.message.contains(fault), "{fault}");
        }
    }
}
