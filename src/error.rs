//! The one error type: a kind for programs, and a sentence for people.

use std::{fmt, io};

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

/// The result of any fallible convoke call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The text names the cause, and the rank at fault as `rank N`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    text: Box<str>,
    lost_rank: Option<u16>,
}

/// The broad class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting was refused. The communicator stays usable.
    InvalidArgument,
    /// The call is not possible in this state, or is not offered.
    InvalidUsage,
    /// Ranks made calls that do not agree.
    Mismatch,
    /// A peer died, left early or failed.
    Remote,
    /// A deadline passed.
    Timeout,
    /// This rank was aborted, or its process is ending.
    Aborted,
    /// The operating system refused something.
    System,
    /// The GPU or its driver refused something.
    Device,
    /// A bug in convoke.
    Internal,
}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($text:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($text)+))
    };
}
pub(crate) use error;

impl Error {
    pub(crate) fn new(kind: ErrorKind, text: impl Into<Box<str>>) -> Self {
        Self { kind, text: text.into(), lost_rank: None }
    }

    pub(crate) fn losing(self, rank: usize) -> Self {
        Self { lost_rank: rank.try_into().ok(), ..self }
    }

    /// A failure to do `action`. When a resource ran out, the text names it and its limit.
    pub(crate) fn system(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let limit = |resource| getrlimit(resource).current.map_or("unlimited".into(), |n| n.to_string());
        let hint = match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ETOOMANYREFS) => {
                format!("; the limit on open files (ulimit -n) is {}", limit(Resource::Nofile))
            }
            Some(libc::ENFILE) => "; the system's limit on open files (fs.file-max) is reached".into(),
            Some(libc::ENOMEM) => {
                format!("; the limit on memory (ulimit -v), in bytes, is {}", limit(Resource::As))
            }
            Some(libc::EAGAIN) => format!(
                "; the limit on threads (ulimit -u) is {}, and on memory (ulimit -v), in bytes, {}",
                limit(Resource::Nproc),
                limit(Resource::As)
            ),
            _ => String::new(),
        };
        error!(System, "cannot {action}: {cause}{hint}")
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The rank that died or left, if that is the cause: the one to [`shrink`](crate::Communicator::shrink) by.
    pub fn lost_rank(&self) -> Option<usize> {
        self.lost_rank.map(usize::from)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<convoke_proxy::Refused> for Error {
    fn from(refused: convoke_proxy::Refused) -> Self {
        error!(Aborted, "{refused}")
    }
}

/// A count with its noun, as in "1 rank" and "2 ranks".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    let ending = if noun.ends_with('s') { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { ending })
}
