use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{HeaderMap, HeaderValue, Request, Response};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::{CALL_LIMIT, CONTENT_TYPE, MAX_HEADER_BYTES, Messages, authority, escaped, framed};
use crate::error::{Error, Result, within};
use crate::log;

const MAX_CALLS: u32 = 16;
const PIPE_BYTES: usize = 32 << 10;

/// Answers the calls of one connection. `handler` gets `PACKAGE.SERVICE/METHOD` and the encoded request.
pub async fn serve<H>(mut stream: UnixStream, handler: H)
where
    H: AsyncFn(&str, Bytes) -> Result<Vec<u8>> + Clone + 'static,
{
    let (from_client, to_client) = stream.split();
    let (filtered, to_server) = tokio::io::duplex(PIPE_BYTES);
    let answer_calls = async {
        let mut builder = h2::server::Builder::new();
        builder.max_concurrent_streams(MAX_CALLS).max_header_list_size(MAX_HEADER_BYTES);
        let mut connection = builder.handshake(tokio::io::join(filtered, to_client)).await?;
        let mut calls = JoinSet::new();
        while let Some((request, respond)) = connection.accept().await.transpose()? {
            while calls.try_join_next().is_some() {}
            calls.spawn_local(answer(request, respond, handler.clone()));
        }
        Ok::<(), h2::Error>(())
    };
    let fault = tokio::select! {
        outcome = authority::strip(from_client, to_server) => outcome.err(),
        outcome = answer_calls => outcome.err().filter(|cause| !cause.is_io()).map(Error::from),
    };
    if let Some(error) = fault {
        log::warning("bad-client", "grpc", &error);
    }
}

/// An error here means that the caller has gone.
async fn answer(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    handler: impl AsyncFn(&str, Bytes) -> Result<Vec<u8>>,
) -> Result<()> {
    let (head, body) = request.into_parts();
    let mut messages = Messages::new(body);
    let work = async {
        let message = messages.next().await?.ok_or_else(|| Error::invalid("the call has no request"))?;
        // Answering before the end of the request would reset the stream.
        if messages.next().await?.is_some() {
            return Err(Error::invalid("the call has more than one request"));
        }
        framed(&handler(head.uri.path().trim_start_matches('/'), message).await?)
    };
    let outcome = tokio::select! {
        outcome = within(CALL_LIMIT, work) => outcome,
        _ = std::future::poll_fn(|context| respond.poll_reset(context)) => return Ok(()),
    };
    let head = Response::builder().header("content-type", CONTENT_TYPE);
    match outcome {
        Ok(reply) => {
            let mut body = respond.send_response(head.body(())?, false)?;
            body.send_data(reply, false)?;
            let mut trailers = HeaderMap::new();
            trailers.insert("grpc-status", HeaderValue::from(0));
            body.send_trailers(trailers)?;
        }
        Err(Error { code, message }) => {
            let head = head.header("grpc-status", code.0).header("grpc-message", escaped(&message));
            respond.send_response(head.body(())?, true)?;
        }
    }
    Ok(())
}
