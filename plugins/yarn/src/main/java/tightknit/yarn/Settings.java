package tightknit.yarn;

import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.hadoop.conf.Configuration;

/** The plugin's settings in {@code yarn-site.xml}. */
final class Settings {
  static final String BINARY = "tightknit.yarn.binary";
  static final String WEIGHTS = "tightknit.yarn.weights";
  static final String OPTIONS = "tightknit.yarn.options";
  static final String DEADLINE = "tightknit.yarn.deadline-ms";
  static final String ROOT = "tightknit.yarn.root";
  private static final int MAX_DEADLINE_MS = 60_000;

  /** The helper's command line, without {@code --devices}. */
  final List<String> command = new ArrayList<>();

  final int deadlineMs;

  /** Where the driver's {@code proc} and {@code dev} are. */
  final Path root;

  Settings(Configuration site) {
    command.addAll(Arrays.asList(text(site, BINARY, "tightknit"), "yarn", "choose"));
    String weights = text(site, WEIGHTS, "");
    if (!weights.isEmpty()) {
      command.add("--weights=" + weights);
    }
    String options = text(site, OPTIONS, "");
    if (!options.isEmpty()) {
      command.addAll(Arrays.asList(options.split("\\s+")));
    }
    String deadline = text(site, DEADLINE, "1000");
    deadlineMs = deadline.matches("[0-9]{1,9}") ? Integer.parseInt(deadline) : 0;
    if (deadlineMs < 1 || deadlineMs > MAX_DEADLINE_MS) {
      throw new IllegalArgumentException(
          DEADLINE
              + " is "
              + Lines.quote(deadline)
              + "; give milliseconds from 1 to "
              + MAX_DEADLINE_MS);
    }
    root = Paths.get(text(site, ROOT, "/"));
  }

  private static String text(Configuration site, String name, String otherwise) {
    String value = site.getTrimmed(name, "");
    return value.isEmpty() ? otherwise : value;
  }
}
