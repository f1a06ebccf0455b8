//! One error for every protocol. gRPC and ttrpc share their status codes.

use std::fmt::{self, Display};
use std::time::Duration;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub i32);

impl Code {
    pub const UNKNOWN: Code = Code(2);
    pub const INVALID_ARGUMENT: Code = Code(3);
    pub const NOT_FOUND: Code = Code(5);
    pub const PERMISSION_DENIED: Code = Code(7);
    pub const RESOURCE_EXHAUSTED: Code = Code(8);
    pub const UNIMPLEMENTED: Code = Code(12);
    pub const UNAVAILABLE: Code = Code(14);
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn new(code: Code, message: impl Display) -> Error {
        Error { code, message: message.to_string() }
    }

    pub fn other(message: impl Display) -> Error {
        Error::new(Code::UNKNOWN, message)
    }

    pub fn invalid(message: impl Display) -> Error {
        Error::new(Code::INVALID_ARGUMENT, message)
    }

    pub fn unavailable(message: impl Display) -> Error {
        Error::new(Code::UNAVAILABLE, message)
    }

    pub fn unimplemented(method: &str) -> Error {
        Error::new(Code::UNIMPLEMENTED, format_args!("cgpin-kube has no method {method:?}"))
    }

    pub fn too_large(what: &str, limit: usize) -> Error {
        Error::new(Code::RESOURCE_EXHAUSTED, format_args!("{what} is over the limit of {limit}"))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

macro_rules! caused_by {
    ($($cause:ty => $code:ident),*) => {$(
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Error {
                Error::new(Code::$code, cause)
            }
        }
    )*};
}

caused_by! {
    std::io::Error => UNAVAILABLE,
    h2::Error => UNAVAILABLE,
    http::Error => UNKNOWN,
    prost::DecodeError => INVALID_ARGUMENT,
    serde_json::Error => INVALID_ARGUMENT
}

pub trait Context<T> {
    /// Says what the error is about.
    fn context(self, subject: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, subject: impl Display) -> Result<T> {
        self.map_err(Into::into).map_err(|error| Error::new(error.code, format_args!("{subject}: {error}")))
    }
}

/// Gives up on `work` after `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::unavailable(format_args!("no answer within {} ms", limit.as_millis()));
    tokio::time::timeout(limit, work).await.map_err(late)?
}
