package tightknit.yarn;

import java.io.File;
import java.io.IOException;
import java.io.InterruptedIOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.TimeUnit;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Lists the GPUs with Hadoop's own query, so that a NodeManager starts without our binary. */
final class Smi {
  private static final Logger LOG = LoggerFactory.getLogger(Smi.class);
  private static final String PATH_VARIABLE = "NVIDIA_SMI_PATH";
  private static final List<String> USUAL_PATHS =
      Arrays.asList("/usr/bin/nvidia-smi", "/bin/nvidia-smi", "/usr/local/nvidia/bin/nvidia-smi");
  private static final int DEADLINE_SECONDS = 10;
  private static final int MAX_LINES = 1024;

  private Smi() {}

  /** The bus ids in the order of the indices, spelt as {@code nvidia-smi} spells them. */
  static List<String> listGpus() throws IOException {
    List<String> command =
        Arrays.asList(find(), "--query-gpu=index,pci.bus_id", "--format=csv,noheader");
    Child child = new Child(command);
    try {
      return read(child);
    } catch (IOException problem) {
      throw new IOException(
          "`"
              + String.join(" ", command)
              + "` must list the GPUs within "
              + DEADLINE_SECONDS
              + " s, but "
              + problem.getMessage()
              + "; check the NVIDIA driver and "
              + PATH_VARIABLE,
          problem);
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
      throw new InterruptedIOException("the wait for nvidia-smi was interrupted");
    } finally {
      child.kill();
    }
  }

  private static String find() throws IOException {
    List<String> paths = new ArrayList<>(USUAL_PATHS);
    paths.add(0, System.getenv().getOrDefault(PATH_VARIABLE, ""));
    for (String path : paths) {
      if (new File(path).isFile()) {
        return new File(path).getAbsolutePath();
      }
    }
    throw new IOException(
        "there is no nvidia-smi; set " + PATH_VARIABLE + " to its path in yarn-env.sh");
  }

  /** Reads the bus ids. The exit code is ignored: one lost GPU makes it nonzero. */
  private static List<String> read(Child child) throws IOException, InterruptedException {
    long end = System.nanoTime() + TimeUnit.SECONDS.toNanos(DEADLINE_SECONDS);
    List<String> busIds = new ArrayList<>();
    List<String> otherLines = new ArrayList<>();
    while (busIds.size() + otherLines.size() <= MAX_LINES) {
      String line = child.exchange("", TimeUnit.NANOSECONDS.toMillis(end - System.nanoTime()));
      if (line == null) {
        String text = String.join(" ", otherLines).trim();
        if (busIds.isEmpty()) {
          throw new IOException("it wrote " + Lines.quote(text) + " and " + child.describeExit());
        }
        if (!text.isEmpty()) {
          LOG.warn("Beside its GPUs, nvidia-smi wrote {}", Lines.quote(text));
        }
        return busIds;
      }
      String[] cells = line.split(",", -1);
      if (cells.length == 2
          && cells[0].trim().matches("[0-9]+")
          && BusId.normalize(cells[1].trim()).isPresent()) {
        busIds.add(cells[1].trim());
      } else {
        otherLines.add(line);
      }
    }
    throw new IOException("it wrote over " + MAX_LINES + " lines");
  }
}
