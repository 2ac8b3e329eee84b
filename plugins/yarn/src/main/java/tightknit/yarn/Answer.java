package tightknit.yarn;

import java.io.IOException;
import java.util.Collections;
import java.util.Set;
import java.util.TreeSet;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;

/** The helper's reply, checked against its question: YARN itself checks only the size of a set. */
final class Answer {
  /** Empty if too few of the free GPUs are healthy. */
  final Set<Device> chosen = new TreeSet<>();
  /** Those of the chosen. */
  final Set<Integer> ids;
  /** The ids of the free GPUs that have failed. */
  final Set<Integer> failed;
  /** The cost, or the reason that none are chosen. */
  final String remark;

  Answer(String line, long serial, Question question) throws IOException {
    String[] words = line.split(" ", 4);
    if (words.length < 4 || !words[0].equals(Long.toString(serial))) {
      throw nonsense(line, question);
    }
    ids = freeIds(words[1], line, question);
    failed = freeIds(words[2], line, question);
    remark = words[3];
    boolean fits = question.free.size() - failed.size() >= question.count;
    if (ids.size() != (fits ? question.count : 0) || !Collections.disjoint(ids, failed)) {
      throw nonsense(line, question);
    }
    for (Integer id : ids) {
      chosen.add(question.free.get(id));
    }
  }

  private static Set<Integer> freeIds(String list, String line, Question question) throws IOException {
    Set<Integer> ids = new TreeSet<>();
    for (String word : list.equals("-") ? new String[0] : list.split(",", -1)) {
      try {
        Integer id = Integer.valueOf(word);
        if (!question.free.containsKey(id) || !ids.add(id)) {
          throw nonsense(line, question);
        }
      } catch (NumberFormatException notAnId) {
        throw nonsense(line, question);
      }
    }
    return ids;
  }

  private static IOException nonsense(String line, Question question) {
    return new IOException("it wrote " + Lines.quote(line) + ", which is no answer to `" + question + "`");
  }
}
