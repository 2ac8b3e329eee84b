package tightknit.yarn;

import java.util.Map;
import java.util.Set;
import java.util.StringJoiner;
import java.util.TreeMap;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;

/** A request for GPUs. The helper's {@code choose.rs} describes the protocol. */
final class Question {
  /** The free GPUs, by id. */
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

  /** The request's line as the helper reads it, without the serial number. */
  @Override
  public String toString() {
    StringJoiner ids = new StringJoiner(",");
    for (Integer id : free.keySet()) {
      ids.add(id.toString());
    }
    return (spread ? "spread " : "pack ") + count + " " + ids;
  }
}
