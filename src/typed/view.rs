//! Borrowed parts of a typed buffer.

use std::marker::PhantomData;

use super::span::ElementSpan;

/// Some elements of a [`TypedBuffer`](crate::TypedBuffer), to read. It works where that does.
#[derive_where::derive_where(Clone, Copy)]
pub struct View<'a, T>(pub(super) ElementSpan<'a, T>);

/// Some elements of a [`TypedBuffer`](crate::TypedBuffer), to read and write in the same ways.
pub struct ViewMut<'a, T>(ElementSpan<'a, T>, PhantomData<&'a mut T>);

impl<'a, T> View<'a, T> {
    #[inline]
    pub(super) fn span(&self) -> ElementSpan<'a, T> {
        self.0
    }

    #[inline]
    pub(super) fn address_field(&self) -> &u64 {
        &self.0.address
    }
}

impl<'a, T> ViewMut<'a, T> {
    pub(super) fn new(span: ElementSpan<'a, T>) -> Self {
        Self(span, PhantomData)
    }

    #[inline]
    pub(super) fn span(&self) -> ElementSpan<'_, T> {
        self.0
    }

    #[inline]
    pub(super) fn address_field(&self) -> &u64 {
        &self.0.address
    }
}
