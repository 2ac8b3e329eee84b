package tightknit.yarn;

import java.util.Map;
import java.util.Set;
import java.util.StringJoiner;
import java.util.TreeMap;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;

/** A request for GPUs. The helper's {@code choose.rs} describes the protocol. */
final class Question {
  /** By id. */
  final Map<Integer, Device> free = new TreeMap<>();

  final int count;
  private final boolean spread;

  Question(Set<Device> free, int count, boolean spread) {
    for (Device device : free) {
      this.free.put(device.getId(), device);
    }
    this.count = count;
    this.spread = spread;
  }

  /** As the helper reads it, after the serial number. */
  @Override
  public String toString() {
    StringJoiner ids = new StringJoiner(",");
    for (Integer id : free.keySet()) {
      ids.add(id.toString());
    }
    return (spread ? "spread " : "pack ") + count + " " + ids;
  }
}
