//! The Varlink interface, its framing and its client.
