package tightknit.yarn;

import java.io.IOException;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Optional;
import java.util.Set;
import java.util.TreeSet;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * The node's GPUs as YARN's devices.
 *
 * <p>Recovery fails on a stored device that is missing or differs in any number or spelling. So a
 * lost GPU keeps its place, and each value is that of Hadoop's plugin unless that one is wrong.
 */
final class Inventory {
  private static final Logger LOG = LoggerFactory.getLogger(Inventory.class);

  private final Set<Device> devices = new TreeSet<>();
  private final Driver driver;

  private Inventory(Driver driver) {
    this.driver = driver;
  }

  /** Lists the devices. {@code answering} are the bus ids that {@code nvidia-smi} lists. */
  static Inventory take(List<String> answering, Driver driver) throws IOException {
    Inventory inventory = new Inventory(driver);
    Set<Integer> minors = new HashSet<>();
    for (String busId : withLostGpus(answering, driver)) {
      int id = inventory.devices.size();
      Optional<Integer> known = driver.minor(normalize(busId));
      int minor = known.orElse(id);
      if (!known.isPresent()) {
        LOG.warn("The driver gives no minor number for GPU {} at {}; taking its index", id, busId);
      } else if (minor != id) {
        LOG.warn(
            "GPU {} is /dev/nvidia{}, unlike in Hadoop's plugin; YARN cannot recover a container"
                + " that got it from that one",
            id,
            minor);
      }
      if (!minors.add(minor)) {
        throw new IOException(
            "two GPUs would be /dev/nvidia"
                + minor
                + "; check each Device Minor in /proc/driver/nvidia/gpus");
      }
      boolean isLost = !answering.contains(busId);
      if (isLost) {
        LOG.warn(
            "GPU {} at {} is lost: the driver has it, and nvidia-smi does not list it", id, busId);
      }
      inventory.devices.add(
          Device.Builder.newInstance()
              .setId(id)
              .setBusID(busId)
              .setDevPath("/dev/nvidia" + minor)
              .setMajorNumber(driver.major(minor))
              .setMinorNumber(minor)
              .setHealthy(!isLost)
              .build());
    }
    return inventory;
  }

  /** Puts each lost GPU back at its index: before the first GPU with a higher bus address. */
  private static List<String> withLostGpus(List<String> answering, Driver driver) {
    Set<String> lost = driver.offeredGpus();
    for (String busId : answering) {
      lost.remove(normalize(busId));
    }
    List<String> all = new ArrayList<>(answering);
    for (String busId : lost) {
      int place = 0;
      while (place < all.size() && normalize(all.get(place)).compareTo(busId) < 0) {
        place++;
      }
      all.add(place, busId);
    }
    return all;
  }

  private static String normalize(String busId) {
    return BusId.normalize(busId).orElse(busId);
  }

  Set<Device> devices() {
    return new TreeSet<>(devices);
  }

  Optional<String> uuid(Device device) {
    return driver.uuid(normalize(device.getBusID()));
  }
}
