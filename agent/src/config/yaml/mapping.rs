//! Matches a mapping's keys to a derived struct's fields in any case, as Go's decoders do.

use std::{fmt, marker::PhantomData, ops::Deref};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, IntoDeserializer, MapAccess, Visitor},
};
use serde_json::Value;
use serde_saphyr::Spanned;

/// A mapping read into the struct `T`. Null counts as an empty mapping.
#[derive(Default)]
pub struct Mapping<T> {
    fields: T,
    /// The entries that `T` has no field for.
    pub others: Vec<Entry>,
    /// It has an entry that `T` has a field for.
    pub has_known_key: bool,
}

pub struct Entry {
    pub line: u64,
    pub key: String,
    pub value: Value,
}

impl<T> Deref for Mapping<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.fields
    }
}

impl Entry {
    pub fn unknown_key_warning(&self) -> String {
        format!("line {}: ignoring the unknown key {:?}", self.line, self.key)
    }
}

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for Mapping<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MappingVisitor(PhantomData))
    }
}

struct MappingVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + Default> Visitor<'de> for MappingVisitor<T> {
    type Value = Mapping<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("\"key: value\" pairs")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Mapping::default())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        let mut keys = AnyCase { map, fields: &[], seen: Vec::new(), others: Vec::new() };
        let fields = T::deserialize(&mut keys)?;
        Ok(Mapping { fields, others: keys.others, has_known_key: !keys.seen.is_empty() })
    }
}

/// Passes each key on in the struct's own spelling, and sets aside those that match no field.
struct AnyCase<A> {
    map: A,
    fields: &'static [&'static str],
    seen: Vec<&'static str>,
    others: Vec<Entry>,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for AnyCase<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        while let Some(key) = self.map.next_key::<Spanned<String>>()? {
            let (line, key) = (key.referenced.line(), key.value.trim());
            match self.fields.iter().find(|field| field.eq_ignore_ascii_case(key)) {
                Some(field) if self.seen.contains(field) => {
                    return Err(Error::custom(format!("line {line}: {field} is given twice")));
                }
                Some(&field) => {
                    self.seen.push(field);
                    return seed.deserialize(field.into_deserializer()).map(Some);
                }
                None => {
                    self.others.push(Entry { line, key: key.into(), value: self.map.next_value()? })
                }
            }
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.map.next_value_seed(seed)
    }
}

impl<'de, A: MapAccess<'de>> Deserializer<'de> for &mut AnyCase<A> {
    type Error = A::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.fields = fields;
        visitor.visit_map(self)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, A::Error> {
        visitor.visit_map(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
