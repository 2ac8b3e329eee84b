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

  /** The address as a current {@code nvidia-smi} writes it. That form sorts in bus order. */
  static Optional<String> normalize(String text) {
    Matcher parts = FORM.matcher(text.toUpperCase(Locale.ROOT));
    if (!parts.matches()) {
      return Optional.empty();
    }
    String domainPadding = "00000000".substring(parts.group(1).length());
    return Optional.of(domainPadding + parts.group());
  }
}
