package tightknit.yarn;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;

/** Reads and quotes another program's output, which may be anything. */
final class Lines {
  static final int MAX_LINE_BYTES = 8192;
  private static final int MAX_QUOTED_CHARS = 200;

  private Lines() {}

  /** The next whole line with its control characters blanked, or null at the end. */
  static String read(InputStream input) throws IOException {
    ByteArrayOutputStream line = new ByteArrayOutputStream();
    for (int next = input.read(); next != '\n'; next = input.read()) {
      if (next < 0) {
        return null;
      }
      if (line.size() == MAX_LINE_BYTES) {
        throw new IOException("it wrote a line of over " + MAX_LINE_BYTES + " bytes");
      }
      boolean isControl = next < ' ' || next == 0x7f;
      line.write(isControl ? ' ' : next);
    }
    return new String(line.toByteArray(), StandardCharsets.UTF_8);
  }

  static String quote(String text) {
    boolean isLong = text.length() > MAX_QUOTED_CHARS;
    return "`" + (isLong ? text.substring(0, MAX_QUOTED_CHARS) + "..." : text) + "`";
  }
}
