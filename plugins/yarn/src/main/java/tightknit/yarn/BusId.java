package tightknit.yarn;

import java.util.Locale;
import java.util.Optional;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** PCI addresses, of which the kernel and {@code nvidia-smi} each have a spelling. */
final class BusId {
  private static final Pattern FORM =
      Pattern.compile("(\\p{XDigit}{4,8})(:\\p{XDigit}{2}:\\p{XDigit}{2}\\.\\p{XDigit})");

  private BusId() {}

  /** As today's {@code nvidia-smi} writes it, which sorts in the order of the bus. */
  static Optional<String> normal(String text) {
    Matcher parts = FORM.matcher(text.toUpperCase(Locale.ROOT));
    if (!parts.matches()) {
      return Optional.empty();
    }
    return Optional.of("00000000".substring(parts.group(1).length()) + parts.group());
  }
}
