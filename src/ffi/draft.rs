//! A value that C fills in one setter at a time.

use super::boundary::{Outcome, contain};
use super::error::{CGPIN_ERR_NULL_POINTER, CGPIN_OK, cgpin_code, cgpin_error};
use crate::model::Error;

/// Remembers which setters were called and the first that failed, so that no setting is dropped in
/// silence.
#[derive(Default)]
pub struct Draft<T> {
    value: T,
    setters: Vec<&'static str>,
    fault: Option<cgpin_error>,
}

impl<T> Draft<T> {
    pub fn value(&self) -> Outcome<&T> {
        self.fault.clone().map_or(Ok(&self.value), Err)
    }

    /// The value, unless a setter was called that `call` does not take.
    pub fn value_for(&self, call: &str, takes: impl Fn(&str) -> bool) -> Outcome<&T> {
        let value = self.value()?;
        match self.setters.iter().find(|setter| !takes(setter)) {
            Some(setter) => {
                let message = format!("{setter} does not apply to {call}; start a new request without it");
                Err(Error::invalid(message).into())
            }
            None => Ok(value),
        }
    }
}

pub trait Editable {
    type Value;

    fn draft(&mut self) -> &mut Draft<Self::Value>;
}

/// The body of a setter.
pub fn edit<E: Editable>(
    object: Option<&mut E>,
    setter: &'static str,
    change: impl FnOnce(&mut E::Value) -> Outcome,
) -> cgpin_code {
    let Some(draft) = object.map(E::draft) else { return CGPIN_ERR_NULL_POINTER };
    if !draft.setters.contains(&setter) {
        draft.setters.push(setter);
    }
    let Err(fault) = contain(|| change(&mut draft.value)) else { return CGPIN_OK };
    draft
        .fault
        .get_or_insert_with(|| cgpin_error::new(fault.code(), format!("{setter}: {}", fault.message())));
    fault.code()
}

pub fn put<T>(field: &mut T, value: T) -> Outcome {
    *field = value;
    Ok(())
}
