//! A configuration file of Hadoop: `<property>` elements, each with a name and a value.

use std::collections::{BTreeMap, HashSet};

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};
use tightknit_topology::Error;
use tightknit_topology::shared::{invalid, shortened};

/// A hundred for each of the most queues.
const MAX_PROPERTIES: usize = 100_000;
const MAX_MESSAGE_CHARS: usize = 200;

pub(super) struct Value {
    pub text: String,
    pub line: usize,
}

/// The texts of one `<property>`.
#[derive(Default)]
struct Property {
    name: String,
    value: String,
    /// `true` if no later property may override this one.
    is_final: String,
}

impl Property {
    /// Reads the short form, `<property name="…" value="…"/>`.
    fn from_attributes(element: &BytesStart) -> Result<Self, String> {
        let mut property = Self::default();
        for attribute in element.attributes().with_checks(false) {
            let attribute = attribute.map_err(|error| error.to_string())?;
            property.append(attribute.key.as_ref(), &attribute.value);
        }
        Ok(property)
    }

    fn append(&mut self, part: &str, text: &str) {
        match part {
            "name" => self.name.push_str(text),
            "value" => self.value.push_str(text),
            "final" => self.is_final.push_str(text),
            _ => {}
        }
    }
}

#[derive(Default)]
struct Configuration {
    values: BTreeMap<String, Value>,
    final_names: HashSet<String>,
    /// The property that is open, and the element that is open within it.
    property: Option<Property>,
    part: String,
}

impl Configuration {
    fn open(&mut self, element: &BytesStart) -> Result<(), String> {
        match element.local_name().as_ref() {
            "property" => self.property = Some(Property::from_attributes(element)?),
            "include" => return Err("an `include` is not followed; paste its file here".into()),
            "allocations" => {
                return Err(
                    "this is the Fair Scheduler's file; convert it with `yarn fs2cs`".into()
                );
            }
            part => self.part = part.into(),
        }
        Ok(())
    }

    fn append(&mut self, text: &str) {
        if let Some(property) = &mut self.property {
            property.append(&self.part, text);
        }
    }

    /// As in Hadoop, a later property overrides an earlier one that is not final, and one without
    /// a value is not set.
    fn close_property(&mut self, line: usize) -> Result<(), String> {
        let Some(Property { name, value, is_final }) = self.property.take() else { return Ok(()) };
        let name = name.trim();
        if value.is_empty() || self.final_names.contains(name) {
            return Ok(());
        }
        if is_final.trim() == "true" {
            self.final_names.insert(name.into());
        }
        self.values.insert(name.into(), Value { text: value.trim().into(), line });
        if self.values.len() > MAX_PROPERTIES {
            return Err(format!("there are over {MAX_PROPERTIES} properties, which is the limit"));
        }
        Ok(())
    }
}

/// The value of each property, by its name.
pub(super) fn parse(xml: &str) -> Result<BTreeMap<String, Value>, Error> {
    let mut reader = Reader::from_str(xml);
    reader.config_mut().expand_empty_elements = true;
    let mut configuration = Configuration::default();
    let mut line = 1;
    let mut counted_bytes = 0;
    loop {
        let event = reader.read_event();
        let position = (reader.buffer_position() as usize).clamp(counted_bytes, xml.len());
        let passed = &xml.as_bytes()[counted_bytes..position];
        line += passed.iter().filter(|&&byte| byte == b'\n').count();
        counted_bytes = position;
        let error_here = |problem: String| invalid(format!("line {line}"), problem);

        match event.map_err(|error| error_here(malformed(&error)))? {
            Event::Start(element) => configuration.open(&element).map_err(error_here)?,
            Event::Text(text) => configuration.append(&text),
            Event::CData(text) => configuration.append(&text),
            // No value that is used has an entity, so it is kept as written, to be refused.
            Event::GeneralRef(name) => configuration.append(&format!("&{};", &*name)),
            Event::End(element) => match element.local_name().as_ref() {
                "configuration" => return Ok(configuration.values),
                "property" => configuration.close_property(line).map_err(error_here)?,
                _ => configuration.part.clear(),
            },
            Event::Eof => {
                let problem = "there is no `</configuration>`; pass all of capacity-scheduler.xml";
                return Err(error_here(problem.into()));
            }
            _ => {}
        }
    }
}

fn malformed(error: &quick_xml::Error) -> String {
    let message = shortened(error, MAX_MESSAGE_CHARS);
    format!("bad XML: {}", message.replace(char::is_control, " "))
}
