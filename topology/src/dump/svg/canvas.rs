//! Writes lines, labelled boxes and text as SVG.

use quick_xml::escape::escape;

const TEXT_COLOUR: &str = "#0f172a";
pub(super) const MARGIN: f64 = 32.0;
/// The mean width of a character in a box's title, and in its detail.
const TITLE_CHAR_WIDTH: f64 = 8.5;
const DETAIL_CHAR_WIDTH: f64 = 6.5;

#[derive(Clone, Copy)]
pub(super) struct Point {
    pub x: f64,
    pub y: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Stroke {
    pub colour: &'static str,
    pub width: f64,
    pub is_dashed: bool,
}

impl Stroke {
    pub const fn solid(colour: &'static str, width: f64) -> Self {
        Self { colour, width, is_dashed: false }
    }
}

#[derive(Clone, Copy)]
pub(super) struct BoxStyle {
    pub width: f64,
    pub height: f64,
    pub fill: &'static str,
    pub border: &'static str,
}

/// Two layers, so that lines go under boxes and text whatever the order of drawing.
#[derive(Default)]
pub(super) struct Canvas {
    lines: String,
    boxes_and_text: String,
}

impl Canvas {
    /// `shape` is SVG path data.
    pub fn path(&mut self, class: &str, shape: &str, stroke: Stroke) {
        let Stroke { colour, width, is_dashed } = stroke;
        let dashes = if is_dashed { " stroke-dasharray=\"6 5\"" } else { "" };
        self.lines += &format!(
            "<path class=\"{class}\" d=\"{shape}\" fill=\"none\" stroke=\"{colour}\" \
             stroke-width=\"{width:.1}\"{dashes}/>\n"
        );
    }

    pub fn labelled_box(
        &mut self,
        class: &str,
        top_centre: Point,
        style: BoxStyle,
        title: &str,
        detail: &str,
    ) {
        let Point { x, y: top } = top_centre;
        let BoxStyle { width, height, fill, border } = style;
        let left = x - width / 2.0;
        self.boxes_and_text += &format!(
            "<rect class=\"{class}\" x=\"{left}\" y=\"{top}\" width=\"{width}\" \
             height=\"{height}\" rx=\"7\" fill=\"{fill}\" stroke=\"{border}\" \
             stroke-width=\"1.5\"/>\n"
        );

        let middle = top + height / 2.0;
        let centred = format!("class=\"{class}\" text-anchor=\"middle\"");
        let title_y = if detail.is_empty() { middle + 5.0 } else { middle - 2.0 };
        self.text(
            Point { x, y: title_y },
            &format!("{centred} font-size=\"14\" font-weight=\"bold\""),
            &shortened(title, (width / TITLE_CHAR_WIDTH) as usize),
        );
        if !detail.is_empty() {
            self.text(
                Point { x, y: middle + 14.0 },
                &format!("{centred} font-size=\"11\""),
                &shortened(detail, (width / DETAIL_CHAR_WIDTH) as usize),
            );
        }
    }

    pub fn text(&mut self, position: Point, attributes: &str, text: &str) {
        let Point { x, y } = position;
        let text = escape(text);
        self.boxes_and_text += &format!("<text x=\"{x}\" y=\"{y}\" {attributes}>{text}</text>\n");
    }

    pub fn into_page(self, title: &str, width: f64, height: f64) -> String {
        let Self { lines, boxes_and_text } = self;
        let title = escape(title);
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height:.0}\" \
             viewBox=\"0 0 {width} {height:.0}\" font-family=\"Helvetica, Arial, sans-serif\" \
             fill=\"{TEXT_COLOUR}\" role=\"img\">\n\
             <title>{title}</title>\n\
             <rect class=\"paper\" width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
             <text class=\"heading\" x=\"{MARGIN}\" y=\"44\" font-size=\"22\" \
             font-weight=\"bold\">{title}</text>\n\
             {lines}{boxes_and_text}</svg>\n"
        )
    }
}

fn shortened(text: &str, max_chars: usize) -> String {
    if text.chars().count() <= max_chars {
        return text.into();
    }
    text.chars().take(max_chars - 1).chain(['…']).collect()
}
