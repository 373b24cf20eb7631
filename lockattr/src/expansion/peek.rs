//! A choice of method by type, for an expansion that cannot see types.

/// Asks about a value of any type, such as whether it is an `Err`. A method for that type wins over
/// the one of [`Fallback`].
pub struct Peek<'a, R>(pub &'a R);

impl<T, E> Peek<'_, Result<T, E>> {
    pub fn __lockattr_is_error(&self) -> bool {
        self.0.is_err()
    }
}

impl<R> std::ops::Deref for Peek<'_, R> {
    type Target = Fallback;

    fn deref(&self) -> &Fallback {
        &Fallback
    }
}

pub struct Fallback;

impl Fallback {
    pub fn __lockattr_is_error(&self) -> bool {
        false
    }
}
