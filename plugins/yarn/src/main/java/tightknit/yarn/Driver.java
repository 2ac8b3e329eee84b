package tightknit.yarn;

import java.io.BufferedInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.DirectoryIteratorException;
import java.nio.file.DirectoryStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Collections;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** What NVIDIA's kernel driver says of each GPU in /proc. The driver also lists lost GPUs. */
final class Driver {
  private static final Logger LOG = LoggerFactory.getLogger(Driver.class);

  /** The number that Linux reserves for NVIDIA's GPUs. */
  private static final int USUAL_MAJOR = 195;

  private static final int MAX_LINES = 100;
  private static final int DEADLINE_SECONDS = 10;

  private final Path root;

  /** The fields of each GPU's {@code information} file, by the normalized bus id. */
  private final Map<String, Map<String, String>> facts;

  /**
   * Reads the files or fails. Guessed minor numbers would shut containers out of the wrong GPUs.
   */
  Driver(Path root) throws IOException {
    this.root = root;
    Path folder = root.resolve("proc/driver/nvidia/gpus");
    FutureTask<Map<String, Map<String, String>>> reading = new FutureTask<>(() -> readAll(folder));
    Child.daemon("driver", reading).start();
    try {
      facts = reading.get(DEADLINE_SECONDS, TimeUnit.SECONDS);
    } catch (ExecutionException | TimeoutException | InterruptedException problem) {
      if (problem instanceof InterruptedException) {
        Thread.currentThread().interrupt();
      }
      throw new IOException(
          "cannot read "
              + folder
              + " within "
              + DEADLINE_SECONDS
              + " s ("
              + problem
              + "); check the NVIDIA driver",
          problem);
    }
  }

  Optional<Integer> minor(String busId) {
    return fact(busId, "Device Minor", "[0-9]{1,3}").map(Integer::valueOf);
  }

  /** Empty for a GPU that the driver has not started, whose UUID it writes as question marks. */
  Optional<String> uuid(String busId) {
    return fact(busId, "GPU UUID", "GPU-[-\\p{XDigit}]{36}");
  }

  int major(int minor) {
    try {
      long deviceNumber = (Long) Files.getAttribute(deviceFile(minor), "unix:rdev");
      // Bits 8 to 19 of a Linux device number are its major number.
      long major = (deviceNumber >> 8) & 0xfff;
      return major == 0 ? USUAL_MAJOR : (int) major;
    } catch (IOException problem) {
      LOG.warn(
          "Taking the major number {}, for want of the device's file: {}",
          USUAL_MAJOR,
          problem.toString());
      return USUAL_MAJOR;
    }
  }

  /** The bus ids of all GPUs, except those that the driver excludes or our cgroup forbids. */
  Set<String> offeredGpus() {
    Set<String> busIds = new TreeSet<>();
    for (String busId : facts.keySet()) {
      boolean isOpen = minor(busId).map(this::deviceFile).filter(Files::isReadable).isPresent();
      if (isOpen && !fact(busId, "GPU Excluded", "Yes").isPresent()) {
        busIds.add(busId);
      }
    }
    return busIds;
  }

  private Path deviceFile(int minor) {
    return root.resolve("dev/nvidia" + minor);
  }

  /** One field of a GPU, if its value matches the regular expression {@code form}. */
  private Optional<String> fact(String busId, String name, String form) {
    String value = facts.getOrDefault(busId, Collections.emptyMap()).get(name);
    if (value == null || !value.matches(form)) {
      return Optional.empty();
    }
    return Optional.of(value);
  }

  private static Map<String, Map<String, String>> readAll(Path folder) throws IOException {
    Map<String, Map<String, String>> facts = new TreeMap<>();
    if (!Files.isDirectory(folder)) {
      return facts;
    }
    try (DirectoryStream<Path> gpus = Files.newDirectoryStream(folder)) {
      for (Path gpu : gpus) {
        Optional<String> busId = BusId.normalize(gpu.toFile().getName());
        if (busId.isPresent()) {
          facts.put(busId.get(), read(gpu.resolve("information")));
        }
      }
    } catch (DirectoryIteratorException problem) {
      throw problem.getCause();
    }
    return facts;
  }

  private static Map<String, String> read(Path file) {
    Map<String, String> facts = new HashMap<>();
    try (InputStream input = new BufferedInputStream(Files.newInputStream(file))) {
      for (int count = 0; count < MAX_LINES; count++) {
        String line = Lines.read(input);
        if (line == null) {
          break;
        }
        String[] parts = line.split(":", 2);
        facts.put(parts[0].trim(), parts.length == 2 ? parts[1].trim() : "");
      }
    } catch (IOException problem) {
      LOG.warn("Cannot read {}: {}", file, problem.toString());
    }
    return facts;
  }
}
